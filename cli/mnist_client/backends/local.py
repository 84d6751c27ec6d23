"""Runs in a folder of this machine."""

import re
import shutil
import subprocess
import sys
import tempfile
import time
import uuid
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import IO, Any, Self

from mnist_api.code import ARCHIVES_FOLDER
from mnist_api.errors import MnistError
from mnist_api.fields import assign
from mnist_api.flags import data_source
from mnist_api.log_excerpt import telling_lines
from mnist_api.manifest import parse_spec
from mnist_api.masking import Secrets
from mnist_api.model import Json
from mnist_api.tracking import TRACKING_MODULE
from mnist_api.why import LogExcerpt, Why
from mnist_api.worker import one_line
from mnist_client.backends.local_run import RECORDS, LocalRun
from mnist_client.check.assessment import PoolReport
from mnist_client.check.request import Check
from mnist_client.delete.deletion import Deletion, Item, remaining_runs, tell_of_kept
from mnist_client.fetch.copy import FetchRequest, copy_run
from mnist_client.kube.runs import RunResource, code_field, code_of, name_taken, no_such_run, origins
from mnist_client.logs import LogLine, last_lines
from mnist_client.project.archive import Project
from mnist_client.storage_pod.store import StoreCommands
from mnist_client.submit.base_spec import require_a_model
from mnist_client.submit.dataset import Dataset
from mnist_client.submit.draft import Draft, fresh_name
from mnist_client.why import from_status, needs_evidence

_POLL_SECONDS = 0.25
_TERM = re.compile(r"(!?)\s*([\w./-]+)\s*(?:(==?|!=)\s*([\w.-]*))?")


class LocalBackend:
    needs_code = False

    def __init__(self, root: Path) -> None:
        if find_spec("google_crc32c") is None:
            raise MnistError("runs on this machine need more packages: pip install 'mnist-operator[trainer]'")
        self._root, self._archives = root, root / RECORDS / f".{ARCHIVES_FOLDER}"
        self._run = partial(LocalRun, root)
        self._store = StoreCommands(_python, str(root))

    def find(self, name: str) -> RunResource | None:
        with suppress(FileNotFoundError):
            return self._run(name).read() if name in self._names() else None
        return None

    def get(self, name: str) -> RunResource:
        if run := self.find(name):
            return run
        raise no_such_run(name, self._names(), str(self._root), "list()")

    def select(self, selector: str) -> list[RunResource]:
        terms = [_TERM.fullmatch(each.strip()) for each in selector.split(",") if selector]
        if None in terms:
            raise MnistError(f"{selector!r} is no selector for local runs: write it like team=vision,try!=2")
        runs = filter(None, map(self.find, self._names()))
        return [run for run in runs if all(term and _matches(run.labels, *term.groups()) for term in terms)]

    def changes(
        self, runs: list[RunResource], outage: float, check: Callable[[], None]
    ) -> Generator[list[RunResource]]:
        while True:
            yield [now for run in runs if (now := self.find(run.name)) and now.uid == run.uid]
            time.sleep(_POLL_SECONDS)

    def locate_files(self, flags: Json) -> list[Dataset]:
        for keyword in ("dataset", "pretrained"):
            text = flags[keyword]
            is_path = isinstance(text, str) and data_source(text) == "path" and "://" not in text
            if is_path and text.casefold() not in ("true", "false"):
                flags[keyword] = str(Path(text).expanduser().absolute())
        return []

    def for_draft(self, draft: Draft) -> Self:
        return self

    def start(self, draft: Draft) -> list[RunResource]:
        resources = self.preview(draft, on_server=False)
        for metadata in (each["metadata"] for each in resources):
            metadata["name"] = metadata.get("name") or fresh_name(metadata.pop("generateName"))
            metadata |= {"uid": str(uuid.uuid4()), "creationTimestamp": datetime.now(UTC).isoformat()}
            if (run := self._run(metadata["name"])).records.exists():
                raise name_taken(run.name)
            if run.folder.exists():
                raise MnistError(f"{run.folder} exists already: give another NAME, or remove that folder")
        try:
            self._archives.mkdir(parents=True, exist_ok=True)  # which also keeps the runs out of a project
            if draft.code and not (archive := self._archive(draft.code)).exists():
                (aside := archive.with_name(f".{uuid.uuid4()}")).write_bytes(draft.code.archive)
                aside.replace(archive)
            for resource in resources:
                self._run(resource["metadata"]["name"]).create(resource, draft.folder)
        except OSError as error:
            raise MnistError(
                f"cannot write to {self._root} ({error.strerror}): choose another folder"
            ) from None
        return [self.get(each["metadata"]["name"]) for each in resources]

    def preview(self, draft: Draft, *, on_server: bool) -> list[Json]:
        for spec in (each["spec"] for each in draft.resources):
            if draft.code:  # a copy, as on a cluster, so that an edit never reaches a run that has begun
                assign(spec, code_field(spec), {"path": str(self._archive(draft.code))})
            for field, text in origins(spec).items():
                if field == "recipe.initFrom" and (first := self.find(text)):
                    require_a_model(first)
                if "/" not in text and (self._root / text).is_dir():
                    assign(spec, field, str(self._root / text))
        return draft.resources

    def edit(self, run: RunResource, changes: Json) -> RunResource:
        parse_spec(run.spec | changes)
        self._run(run.name).edit(changes)
        return self.get(run.name)

    def ask_storage(self, run: RunResource, verb: str) -> Any:
        return self._store.ask(verb, run.name)

    def lines(self, run: RunResource, workers: tuple[int, ...], tail: int, follow: bool) -> Iterator[LogLine]:
        """All its workers are one process, with one log."""
        local = self._run(run.name)
        with local.log.open(errors="replace", newline="\n") as log:
            so_far = log.readlines()
            rest = so_far.pop() if follow and so_far and not so_far[-1].endswith("\n") else ""
            for text in last_lines(so_far, tail):
                yield LogLine("", 0, 0, text.removesuffix("\n"))
            while follow:
                follow = local.is_alive
                *whole, rest = (rest + log.read()).split("\n")
                yield from (LogLine("", 0, 0, text) for text in whole)
                time.sleep(_POLL_SECONDS if follow else 0)

    def why(self, run: RunResource) -> Why:
        why, status = from_status(run), run.status
        has_failed, failure = status.phase == "Failed", status.last_failure
        if has_failed or (failure and needs_evidence(why)):
            message = failure.message if failure and not has_failed else status.message or ""
            lines = telling_lines(self._run(run.name).log_end(), message, went_on=not has_failed)
            why = why.replace(log=LogExcerpt(lines=lines) if lines else None)
        return why.masked(Secrets.of(run.spec))

    def fetch(self, request: FetchRequest, into: Path) -> None:
        if into.resolve().is_relative_to((self._root / request.name).resolve()):
            raise MnistError(f"the run is in {self._root / request.name} already: fetch it to another folder")
        if not (self._root / request.name).is_dir():
            self.get(request.name)
        copy_run(self._store, f"--folder={request.name}", into, everything=request.everything, cluster=None)

    def track(self, run: RunResource, status: str) -> str:
        return self._store.run(TRACKING_MODULE, f"--status={status}", "--", run.name)

    def deletion(self, runs: list[RunResource], *, files: bool) -> Deletion:
        own = [self._run(run.name) for run in runs]
        items = [Item("run", run.name, run.status.phase or "") for run in runs]
        items += [Item("folder", str(run.folder)) for run in own if files and run.folder.exists()]

        def carry_out() -> None:
            remaining_runs(runs, self.select(""), files=files)
            for run in own:
                run.stop()
            if files and (folders := [run.name for run in own if run.folder.exists()]):
                tell_of_kept(self._store.ask("remove_runs", *folders))
            for run in own:
                shutil.rmtree(run.records)

        remaining_runs(runs, self.select(""), files=files)
        return Deletion(items, carry_out)

    def unused(self, storage: Json | None) -> Deletion:
        def archives() -> set[Path]:
            used = {Path(code_of(run.spec).get("path", "")) for run in self.select("")}
            return set(self._archives.glob("*.tar.gz")) - used

        def carry_out() -> None:
            for path in found & archives():
                path.unlink()

        found = archives()
        return Deletion([Item("upload", str(path), "code") for path in sorted(found)], carry_out)

    def check(self, request: Check) -> PoolReport:
        raise MnistError("a check is of a cluster's nodes: use Client() for it")

    def hint(self, *arguments: str) -> str:
        return f"{arguments[0]}()"

    def _names(self) -> list[str]:
        return sorted(each.parent.name for each in (self._root / RECORDS).glob("*/run.json"))

    def _archive(self, project: Project) -> Path:
        return self._archives / f"{project.digest}.tar.gz"


@contextmanager
def _python(*arguments: str, write: None) -> Iterator[IO[bytes]]:
    """The same modules read a storage here as in a pod. Nothing is uploaded, so none has an input."""
    with tempfile.TemporaryFile() as output:
        command = sys.executable, "-P", "-m", *arguments
        done = subprocess.run(command, stdin=subprocess.DEVNULL, stdout=output, stderr=subprocess.PIPE)
        if done.returncode:
            last = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
            raise MnistError(one_line(last.removeprefix("error: ")))
        output.seek(0)
        yield output


def _matches(
    labels: dict[str, str], negated: str, key: str, comparison: str | None, value: str | None
) -> bool:
    if comparison is None:
        return (key in labels) != bool(negated)
    return (labels.get(key) == value) != (comparison == "!=")
