"""The one module that runs kubectl, so every kubeconfig and login that works for it works here."""

import json
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import IO

from mnist_api.errors import MnistError
from mnist_api.model import Json
from mnist_api.names import CONTAINER
from mnist_client.kube.connection import ClusterError, Connection, LogStream, as_options

_NO_KUBECTL = "kubectl is not on PATH: install it"


class Kubectl(Connection):
    def namespace(self) -> str:
        """Only kubectl knows whether it comes from a flag, a context or a pod."""
        return self.run(
            "create",
            "configmap",
            "mnist-namespace",
            "--dry-run=server",
            "--output=jsonpath={.metadata.namespace}",
        )

    def get(self, kind: str, name: str) -> Json | None:
        text = self.run("get", kind, "--output=json", "--ignore-not-found", "--", name)
        return json.loads(text) if text.strip() else None

    def items(
        self, kind: str, *, selector: str = "", fields: str = "", everywhere: bool = False
    ) -> list[Json]:
        chosen = as_options(
            {"all_namespaces": everywhere or "", "selector": selector, "field_selector": fields}
        )
        return list(json.loads(self.run("get", kind, "--output=json", *chosen))["items"])

    def names(self, kind: str) -> list[str]:
        return self.run("get", kind, "--output=jsonpath={.items[*].metadata.name}").split()

    def create(self, resource: Json, *, dry_run: bool = False) -> Json:
        options = ["--dry-run=server"] if dry_run else []
        return dict(json.loads(self.run("create", "--filename=-", "--output=json", *options, given=resource)))

    def patch(self, kind: str, name: str, changes: Json) -> Json:
        patch = f"--patch={json.dumps(changes, separators=(',', ':'))}"
        return dict(json.loads(self.run("patch", kind, "--type=merge", patch, "--output=json", "--", name)))

    def delete(self, kind: str, *names: str, force: bool = False) -> None:
        at_once = ("--force", "--grace-period=0") if force else ()
        self.run("delete", kind, "--ignore-not-found", "--wait=false", *at_once, "--", *names)

    def delete_selected(self, kind: str, selector: str) -> None:
        self.run("delete", kind, f"--selector={selector}", "--wait=false")

    def read(self, path: str) -> Json:
        return dict(json.loads(self.run("get", "--raw", path)))

    def watch(self, path: str) -> AbstractContextManager[IO[bytes]]:
        return self.stream("get", "--raw", path)

    def log(self, pod: str, **options: str | int | bool) -> str:
        return self.run("logs", pod, *as_options(options))

    def follow_log(self, pod: str, **options: str | int | bool) -> LogStream:
        process = self.start("logs", pod, *as_options(options), "--follow", errors=subprocess.DEVNULL)

        def lines() -> Iterator[bytes]:
            with process:
                yield from process.stdout or ()

        return LogStream(lines(), process.kill)

    def execute(self, pod: str, *command: str, given: bytes | None = None) -> str:
        return self.run("exec", *["--stdin"] * (given is not None), *_in_pod(pod, command), given=given)

    def execute_reading(self, pod: str, *command: str) -> AbstractContextManager[IO[bytes]]:
        return self.stream("exec", *_in_pod(pod, command))

    def execute_writing(self, pod: str, *command: str, write: Callable[[IO[bytes]], None]) -> None:
        self.feed("exec", "--stdin", *_in_pod(pod, command), write=write)

    def run(self, *arguments: str, given: object = None) -> str:
        process = self.start(*arguments, errors=subprocess.PIPE, given=subprocess.PIPE)
        with process, self._checked(process):
            out, errors = process.communicate(_encoded(given))
        if process.returncode:
            raise ClusterError(errors.decode(errors="replace"))
        return out.decode(errors="replace")

    def start(
        self, *arguments: str, errors: IO[bytes] | int, given: int = subprocess.DEVNULL
    ) -> subprocess.Popen[bytes]:
        command = ["kubectl", *as_options(self.flags), *arguments]
        try:
            return subprocess.Popen(command, stdin=given, stdout=subprocess.PIPE, stderr=errors)
        except FileNotFoundError:
            raise MnistError(_NO_KUBECTL) from None

    @contextmanager
    def stream(self, *arguments: str) -> Iterator[IO[bytes]]:
        with tempfile.TemporaryFile() as errors, self.start(*arguments, errors=errors) as process:
            assert process.stdout
            with self._checked(process):
                try:
                    yield process.stdout
                    process.wait()
                except MnistError:
                    if process.stdout.read(1) or process.wait() == 0:
                        raise
            if process.returncode:
                errors.seek(0)
                raise ClusterError(errors.read().decode(errors="replace"))

    def feed(self, *arguments: str, write: Callable[[IO[bytes]], None]) -> None:
        with tempfile.TemporaryFile() as errors:
            process = self.start(*arguments, errors=errors, given=subprocess.PIPE)
            assert process.stdin
            with suppress(BrokenPipeError), process, self._checked(process):  # its complaint says why
                with suppress(BrokenPipeError):
                    write(process.stdin)
                process.communicate()
            if process.returncode:
                errors.seek(0)
                raise ClusterError(errors.read().decode(errors="replace"))

    @contextmanager
    def _checked(self, process: subprocess.Popen[bytes]) -> Iterator[None]:
        with self._objections(process.kill) as objections:
            yield
        if objections and process.wait():
            raise objections[0]


def _in_pod(pod: str, command: tuple[str, ...]) -> tuple[str, ...]:
    return pod, f"--container={CONTAINER}", "--", *command


def _encoded(given: object) -> bytes:
    if isinstance(given, bytes):
        return given
    return b"" if given is None else json.dumps(given).encode()
