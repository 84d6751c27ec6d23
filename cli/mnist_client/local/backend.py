"""Runs in a folder of this machine."""

import json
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
from mnist_api.export import ARCHIVES_MODULE, COMMANDS_MODULE, EXPORT_MODULE
from mnist_api.fields import assign, flatten
from mnist_api.flags import data_source
from mnist_api.manifest import parse_spec
from mnist_api.model import Json
from mnist_api.tracking import TRACKING_MODULE
from mnist_api.worker import one_line
from mnist_client.backend import Fetch
from mnist_client.check.request import Check
from mnist_client.check.verdict import Verdict
from mnist_client.cluster.run_log import Line
from mnist_client.deletion import Deletion, Item, others_than, require_unneeded
from mnist_client.fetch.archive import unpack
from mnist_client.fetch.code import add_code
from mnist_client.local.process import RECORDS, LocalRun
from mnist_client.submit.code import Code
from mnist_client.submit.dataset import Dataset
from mnist_client.submit.draft import Draft, fresh_name
from mnist_client.submit.origin import ORIGIN_FIELDS
from mnist_client.submit.project import Project
from mnist_client.trainings import Training, name_taken, no_such_run

_POLL_SECONDS = 0.25
_TERM = re.compile(r"(!?)\s*([\w./-]+)\s*(?:(==?|!=)\s*([\w.-]*))?")


class LocalBackend:
    needs_code = False

    def __init__(self, root: Path) -> None:
        if find_spec("google_crc32c") is None:
            raise MnistError("runs on this machine need more packages: pip install 'mnist-operator[trainer]'")
        self._root, self._archives = root, root / RECORDS / f".{ARCHIVES_FOLDER}"

    def find(self, name: str) -> Training | None:
        with suppress(FileNotFoundError):
            return self._run(name).read() if name in self._names() else None
        return None

    def get(self, name: str) -> Training:
        if run := self.find(name):
            return run
        raise no_such_run(name, self._names(), str(self._root), "list()")

    def select(self, selector: str) -> list[Training]:
        terms = [_TERM.fullmatch(each.strip()) for each in selector.split(",") if selector]
        if None in terms:
            raise MnistError(f"{selector!r} is no selector for local runs: write it like team=vision,try!=2")
        runs = filter(None, map(self.find, self._names()))
        return [run for run in runs if all(term and _meets(run.labels, *term.groups()) for term in terms)]

    def changes(
        self, runs: list[Training], outage: float, check: Callable[[], None]
    ) -> Generator[list[Training]]:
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

    def of(self, draft: Draft) -> Self:
        return self

    def start(self, draft: Draft) -> list[Training]:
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
            if (project := self._project(draft)) and not (archive := self._archive(project)).exists():
                (aside := archive.with_name(f".{uuid.uuid4()}")).write_bytes(project.archive)
                aside.replace(archive)
            for resource in resources:
                self._run(resource["metadata"]["name"]).create(resource, draft.folder)
        except OSError as error:
            raise MnistError(
                f"cannot write to {self._root} ({error.strerror}): choose another folder"
            ) from None
        return [self.get(each["metadata"]["name"]) for each in resources]

    def preview(self, draft: Draft, *, on_server: bool) -> list[Json]:
        project = self._project(draft)
        for spec in (each["spec"] for each in draft.resources):
            if project:  # a copy, as on a cluster, so that an edit never reaches a run that has begun
                assign(
                    spec,
                    "script.code" if "script" in spec else "recipe.code",
                    {"path": str(self._archive(project))},
                )
            for field in ORIGIN_FIELDS:
                if (text := flatten(spec).get(field)) and "/" not in text and (self._root / text).is_dir():
                    assign(spec, field, str(self._root / text))
        return draft.resources

    def edit(self, run: Training, changes: Json) -> Training:
        parse_spec(run.spec | changes)
        self._run(run.name).edit(changes)
        return self.get(run.name)

    def ask_storage(self, run: Training, verb: str) -> Any:
        with self._python(COMMANDS_MODULE, verb, "--", run.name) as answer:
            return json.load(answer)

    def lines(self, run: Training, workers: tuple[int, ...], tail: int, follow: bool) -> Iterator[Line]:
        """All its workers are one process, with one log."""
        local = self._run(run.name)
        with local.log.open(errors="replace", newline="\n") as log:
            so_far = log.readlines()
            rest = so_far.pop() if follow and so_far and not so_far[-1].endswith("\n") else ""
            for text in so_far[max(0, len(so_far) - tail) if tail >= 0 else 0 :]:
                yield Line("", 0, 0, text.removesuffix("\n"))
            while follow:
                follow = local.is_alive
                *whole, rest = (rest + log.read()).split("\n")
                yield from (Line("", 0, 0, text) for text in whole)
                time.sleep(_POLL_SECONDS * follow)

    def fetch(self, request: Fetch, into: Path) -> None:
        if into.resolve().is_relative_to((self._root / request.name).resolve()):
            raise MnistError(f"the run is in {self._root / request.name} already: fetch it to another folder")
        if not (self._root / request.name).is_dir():
            self.get(request.name)
        with self._python(
            EXPORT_MODULE, f"--folder={request.name}", *["--all"] * request.everything
        ) as stream:
            unpack(stream, into)
        add_code(None, into, partial(self._python, ARCHIVES_MODULE, "get", "--"))

    def track(self, run: Training, status: str) -> str:
        with self._python(TRACKING_MODULE, f"--status={status}", "--", run.name) as page:
            return page.read().decode().strip()

    def removal(self, runs: list[Training], *, files: bool) -> Deletion:
        own = [self._run(run.name) for run in runs]
        items = [Item("run", run.name, run.status.phase or "") for run in runs]
        items += [Item("folder", str(run.folder)) for run in own if files and run.folder.exists()]

        def check() -> None:
            others = others_than(runs, self.select(""))
            require_unneeded(runs if files else [], others)

        def carry_out() -> None:
            check()
            for run in own:
                run.stop()
                if files and run.folder.exists():
                    shutil.rmtree(run.folder)
                shutil.rmtree(run.records)

        check()
        return Deletion(items, carry_out)

    def unused(self, storage: Json | None) -> Deletion:
        def archives() -> set[Path]:
            return set(self._archives.glob("*.tar.gz")) - {
                Path(run.code.get("path", "")) for run in self.select("")
            }

        def carry_out() -> None:
            for path in found & archives():
                path.unlink()

        found = archives()
        return Deletion([Item("upload", str(path), "code") for path in sorted(found)], carry_out)

    def check(self, request: Check) -> Verdict:
        raise MnistError("a check is of a cluster's nodes: use Client() for it")

    def hint(self, *arguments: str) -> str:
        return f"{arguments[0]}()"

    def _run(self, name: str) -> LocalRun:
        return LocalRun(self._root, name)

    def _names(self) -> list[str]:
        return sorted(each.parent.name for each in (self._root / RECORDS).glob("*/run.json"))

    def _project(self, draft: Draft) -> Project | None:
        return Project.read(draft.code_paths) if isinstance(draft.code, Code) else draft.code

    def _archive(self, project: Project) -> Path:
        return self._archives / f"{project.digest}.tar.gz"

    @contextmanager
    def _python(self, module: str, *arguments: str) -> Iterator[IO[bytes]]:
        """The same modules read a storage here as in a pod."""
        with tempfile.TemporaryFile() as output:
            command = sys.executable, "-P", "-m", module, f"--root={self._root}", *arguments
            done = subprocess.run(command, stdin=subprocess.DEVNULL, stdout=output, stderr=subprocess.PIPE)
            if done.returncode:
                last = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
                raise MnistError(one_line(last.removeprefix("error: ")))
            output.seek(0)
            yield output


def _meets(labels: dict[str, str], negated: str, key: str, comparison: str | None, value: str | None) -> bool:
    if comparison is None:
        return (key in labels) != bool(negated)
    return (labels.get(key) == value) != (comparison == "!=")
