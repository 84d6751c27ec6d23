"""The one module that runs kubectl, so every kubeconfig and login that works for it works here."""

import json
import shlex
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import IO

from mnist_api.model import Json
from mnist_api.names import KIND, PLURAL
from mnist_api.worker import one_line
from mnist_cli.errors import CommandError

_NO_KUBECTL = "kubectl is not on PATH: install it"
_NO_CRD = f"this cluster does not know {KIND}: install the mnist-operator chart, or check --context"
_UNKNOWN_KIND = (
    f'resource type "{PLURAL}"',
    f'no matches for kind "{KIND}"',
    f"could not find the requested resource (post {PLURAL}.",  # while kubectl's cache lists a deleted CRD
)


class KubectlError(CommandError):
    def __init__(self, complaint: str) -> None:
        self.already_exists = "(AlreadyExists)" in complaint
        self.forbidden = "(Forbidden)" in complaint
        self.unknown_kind = any(words in complaint for words in _UNKNOWN_KIND)
        super().__init__(_NO_CRD if self.unknown_kind else _last_words(complaint))


@dataclass
class Kubectl:
    flags: dict[str, str] = field(default_factory=dict)
    """kubectl's own, such as namespace and context."""

    def run(self, *arguments: str, given: object = None) -> str:
        try:
            done = subprocess.run(
                self._command(arguments),
                input=b"" if given is None else json.dumps(given).encode(),
                capture_output=True,
            )
        except FileNotFoundError:
            raise CommandError(_NO_KUBECTL) from None
        if done.returncode:
            raise KubectlError(done.stderr.decode(errors="replace"))
        return done.stdout.decode(errors="replace")

    def get(self, kind: str, name: str) -> Json | None:
        text = self.run("get", kind, "--output=json", "--ignore-not-found", "--", name)
        return json.loads(text) if text.strip() else None

    def items(self, kind: str, *options: str) -> list[Json]:
        found: list[Json] = json.loads(self.run("get", kind, "--output=json", *options))["items"]
        return found

    def create(self, resource: Json, *options: str) -> Json:
        created: Json = json.loads(
            self.run("create", "--filename=-", "--output=json", *options, given=resource)
        )
        return created

    def delete(self, kind: str, *names: str, force: bool = False) -> None:
        at_once = ("--force", "--grace-period=0") if force else ()
        self.run("delete", kind, "--ignore-not-found", "--wait=false", *at_once, "--", *names)

    def start(self, *arguments: str, errors: IO[bytes] | int) -> subprocess.Popen[bytes]:
        try:
            return subprocess.Popen(
                self._command(arguments), stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=errors
            )
        except FileNotFoundError:
            raise CommandError(_NO_KUBECTL) from None

    @contextmanager
    def stream(self, *arguments: str) -> Iterator[IO[bytes]]:
        """Read it to its end. If kubectl failed, that explains a stream that made no sense, so it wins."""
        with tempfile.TemporaryFile() as errors, self.start(*arguments, errors=errors) as process:
            assert process.stdout
            try:
                yield process.stdout
                process.wait()
            except CommandError:
                if process.stdout.read(1) or process.wait() == 0:
                    raise
            finally:
                process.kill()
            if process.returncode:
                errors.seek(0)
                raise KubectlError(errors.read().decode(errors="replace"))

    def hint(self, *arguments: str) -> str:
        """A command of this plugin for the user to paste, aimed at the same cluster."""
        return shlex.join(["kubectl", "mnist", *arguments, *self._command(())[1:]])

    def _command(self, arguments: tuple[str, ...]) -> list[str]:
        return ["kubectl", *(f"--{flag}={value}" for flag, value in self.flags.items()), *arguments]


def _last_words(complaint: str) -> str:
    """Before them, kubectl may log every failed try."""
    noise = ("Warning:", "command terminated with exit code")
    lines = [line for line in complaint.splitlines() if not line.startswith(noise) and ".go:" not in line]
    return one_line(" ".join(lines).removeprefix("error: ")) or "kubectl failed, and did not say why"
