"""The one module that runs kubectl, so every kubeconfig and login that works for it works here."""

import json
import os
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from subprocess import DEVNULL, PIPE, Popen
from typing import IO

from mnist_api.errors import MnistError
from mnist_api.model import Json
from mnist_api.names import CONTAINER
from mnist_client.kube.connection import ClusterError, Connection, LogStream, Write, as_options
from mnist_client.kube.prompts import ErrorOutput

_STDIN = "--filename=-"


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
        return dict(json.loads(self.run("create", _STDIN, "--output=json", *options, given=resource)))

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
        if given is None or not _terminal():
            return self._retrying(lambda: self._run_once(arguments, given))
        with tempfile.NamedTemporaryFile("w", suffix=".json") as file:  # a login plugin may need the terminal
            json.dump(given, file)
            file.flush()
            return self.run(*(f"--filename={file.name}" if each == _STDIN else each for each in arguments))

    def _run_once(self, arguments: Sequence[str], given: Json | None) -> str:
        with self._started(arguments, piped=given is not None, prompts=True) as (process, errors):
            output, _ = process.communicate(None if given is None else json.dumps(given).encode())
            if process.returncode:
                raise ClusterError(errors.text())
        return output.decode(errors="replace")

    @contextmanager
    def stream(self, *arguments: str, write: Write | None = None) -> Iterator[IO[bytes]]:
        prompts = arguments[0] != "exec"  # whose errors are also those of a command that goes on
        with self._started(arguments, piped=write is not None, prompts=prompts) as (process, errors):
            assert process.stdout
            if write and process.stdin:
                with suppress(BrokenPipeError), process.stdin:  # kubectl's own error says why
                    write(process.stdin)
            try:
                yield process.stdout
            except MnistError:
                if process.stdout.read(1) or process.wait() == 0:
                    raise
            if process.wait():
                raise ClusterError(errors.text())

    @contextmanager
    def _started(
        self, arguments: Sequence[str], *, piped: bool, prompts: bool
    ) -> Iterator[tuple[Popen[bytes], ErrorOutput]]:
        stdin = PIPE if piped else None if prompts and _terminal() else DEVNULL
        with (
            tempfile.TemporaryFile() as file,
            self._start(*arguments, stdin=stdin, stderr=file) as process,
            self._checked(process.kill),
        ):
            errors = ErrorOutput(file)
            with errors.showing_prompts(process) if prompts else nullcontext():
                yield process, errors

    def _start(self, *arguments: str, stdin: int | None, stderr: IO[bytes] | int) -> Popen[bytes]:
        command = ["kubectl", *as_options(self.flags), *arguments]
        try:
            return Popen(command, stdin=stdin, stdout=PIPE, stderr=stderr)
        except FileNotFoundError:
            raise MnistError("kubectl is not on PATH: install it") from None


def _terminal() -> bool:
    return os.isatty(0)
