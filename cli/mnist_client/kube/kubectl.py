"""The one module that runs kubectl, so every kubeconfig and login that works for it works here."""

import json
import tempfile
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from subprocess import DEVNULL, PIPE, Popen
from typing import IO

from mnist_api.errors import MnistError
from mnist_api.model import Json
from mnist_api.names import CONTAINER
from mnist_client.kube.connection import ClusterError, Connection, LogStream, Write, as_options


class Kubectl(Connection):
    def namespace(self) -> str:
        """Only kubectl knows whether it comes from a flag, a context or a pod."""
        output = "--output=jsonpath={.metadata.namespace}"
        return self.run("create", "configmap", "mnist-namespace", "--dry-run=server", output)

    def get(self, kind: str, name: str) -> Json | None:
        text = self.run("get", kind, "--output=json", "--ignore-not-found", "--", name)
        return json.loads(text) if text.strip() else None

    def items(
        self, kind: str, *, selector: str = "", fields: str = "", everywhere: bool = False
    ) -> list[Json]:
        chosen = {"all_namespaces": everywhere or "", "selector": selector, "field_selector": fields}
        return list(json.loads(self.run("get", kind, "--output=json", *as_options(chosen)))["items"])

    def create(self, resource: Json, *, dry_run: bool = False) -> Json:
        options = ["--dry-run=server"] if dry_run else []
        return dict(json.loads(self.run("create", "--filename=-", "--output=json", *options, given=resource)))

    def patch(self, kind: str, name: str, changes: Json) -> Json:
        patch = f"--patch={json.dumps(changes, separators=(',', ':'))}"
        return dict(json.loads(self.run("patch", kind, "--type=merge", patch, "--output=json", "--", name)))

    def delete(self, kind: str, *names: str, force: bool = False) -> None:
        at_once = ("--force", "--grace-period=0") if force else ()
        self.run("delete", kind, "--ignore-not-found", "--wait=false", *at_once, "--", *names)

    def read(self, path: str) -> Json:
        return dict(json.loads(self.run("get", "--raw", path)))

    def watch(self, path: str) -> AbstractContextManager[IO[bytes]]:
        return self.stream("get", "--raw", path)

    def log(self, pod: str, **options: str | int | bool) -> str:
        return self.run("logs", pod, *as_options(options))

    def follow_log(self, pod: str, **options: str | int | bool) -> LogStream:
        process = self._start("logs", pod, *as_options(options), "--follow", stdin=DEVNULL, stderr=DEVNULL)

        def lines() -> Iterator[bytes]:
            with process:
                yield from process.stdout or ()

        return LogStream(lines(), process.kill)

    def execute(
        self, pod: str, *command: str, write: Write | None = None
    ) -> AbstractContextManager[IO[bytes]]:
        options = ["--stdin"] if write else []
        return self.stream("exec", *options, pod, f"--container={CONTAINER}", "--", *command, write=write)

    def run(self, *arguments: str, given: Json | None = None) -> str:
        with self._start(*arguments, stdin=PIPE, stderr=PIPE) as process, self._checked(process.kill):
            output, errors = process.communicate(json.dumps(given).encode() if given else b"")
            if process.returncode:
                raise ClusterError(errors.decode(errors="replace"))
        return output.decode(errors="replace")

    @contextmanager
    def stream(self, *arguments: str, write: Write | None = None) -> Iterator[IO[bytes]]:
        with (
            tempfile.TemporaryFile() as errors,
            self._start(*arguments, stdin=PIPE, stderr=errors) as process,
            self._checked(process.kill),
        ):
            assert process.stdin
            assert process.stdout
            with suppress(BrokenPipeError), process.stdin:  # kubectl's own error says why
                if write:
                    write(process.stdin)
            try:
                yield process.stdout
            except MnistError:
                if process.stdout.read(1) or process.wait() == 0:
                    raise
            if process.wait():
                errors.seek(0)
                raise ClusterError(errors.read().decode(errors="replace"))

    def _start(self, *arguments: str, stdin: int, stderr: IO[bytes] | int) -> Popen[bytes]:
        command = ["kubectl", *as_options(self.flags), *arguments]
        try:
            return Popen(command, stdin=stdin, stdout=PIPE, stderr=stderr)
        except FileNotFoundError:
            raise MnistError("kubectl is not on PATH: install it") from None
