"""All that comes between the workers' meeting and the command: the run's folder, the code, the packages."""

import json
import logging
import os
from dataclasses import dataclass, replace
from pathlib import Path

import mnist_store as storage
from mnist_api.model import Json
from mnist_api.names import POD_IP_VARIABLE
from mnist_api.result import Result
from mnist_store import Checkpoint, Folder
from mnist_store.container import unpack
from mnist_store.starts import Start
from mnist_supervisor import code
from mnist_supervisor.config import WorkerConfig
from mnist_supervisor.events import Met
from mnist_supervisor.key_value import KeyValueClient
from mnist_supervisor.publisher import Publisher
from mnist_supervisor.requirements import Requirements, stored_lock
from mnist_supervisor.resume import ResumePoint, manifest_text, open_run, read
from mnist_supervisor.script import processes
from mnist_supervisor.script.work import WorkFolder

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class Prepared:
    order: Json
    """For the zygote."""
    start: Start | None
    checkpoint: Checkpoint | None
    checkpoint_folder: Folder | None


@dataclass
class Installed:
    """What a worker's first round leaves for the later ones."""

    lock: str | None = None
    packages: Path | None = None


class Setup:
    def __init__(
        self, config: WorkerConfig, publisher: Publisher, scratch: Path, installed: Installed
    ) -> None:
        assert config.spec.script
        self._config, self._publisher, self._scratch = config, publisher, scratch
        self._command = config.spec.script.command
        self._installed = installed
        self.work = WorkFolder(config, scratch)

    def prepare(self, meeting: Met) -> Prepared | Result:
        """Worker 0 goes first and tells the others. Returns on all together, or with an earlier result."""
        config, values = self._config, KeyValueClient(meeting.server, meeting.token)
        # A service mesh makes connections look like loopback, so the pod's own word comes first.
        address = (config.workers > 1 and os.environ.get(POD_IP_VARIABLE)) or meeting.own_address
        address = address.removeprefix("::ffff:")
        if config.worker == 0:
            if isinstance(start := self._lead(address), Result):
                return start
            values.set("start", json.dumps(start).encode())
        start = json.loads(values.get("start"))
        if config.worker:
            self.work.open()
        if start["lock"] and not self._installed.lock:
            self._installed.packages = self._requirements().install(start["lock"])
            self._installed.lock = start["lock"]
        variables = processes.environment(
            config,
            start=start,
            own_address=address,
            work=self.work.path,
            runtime=processes.runtime_folder(self._scratch),
            packages=self._installed.packages,
        )
        prepared = Prepared(
            order={"command": self._command, "folder": str(self._folder()), "environment": variables},
            start=Start(*start["start"]) if start["start"] else None,
            checkpoint=None,
            checkpoint_folder=None,
        )
        if saved := start["checkpoint"]:
            folder = storage.open_folder(saved["location"])
            checkpoint = unpack(read(lambda each: each.read(saved["name"]), folder) or b"")
            checkpoint = replace(checkpoint, name=saved["name"])
            prepared = replace(prepared, checkpoint=checkpoint, checkpoint_folder=folder)
        # Together, or a script's own timeout for its peers would run while another worker still installs.
        if values.add("prepared", 1) == config.workers:
            values.set("go", b"")
        values.get("go")
        return prepared

    def _lead(self, address: str) -> Json | Result:
        config, publisher = self._config, self._publisher
        if not code.has_code_to_unpack(config):  # before the run's folder is made, or an earlier run deleted
            processes.require_file(self._command, self._folder())
        point: ResumePoint | Result = open_run(
            config, plan=lambda point: point, begin=lambda _: publisher.begin()
        )
        if isinstance(point, Result):
            return point
        saved = point.checkpoint
        if point.borrowed_from and not saved:
            log.info(
                "resumeFrom: %s holds no checkpoint, so only its work/ is used, and steps() begins at step 0",
                point.borrowed_from,
            )
        publisher.resume(
            manifest=manifest_text(config.name, config.spec, config.labels),
            saved=point.summary,
            borrowed_from=point.borrowed_from,
        )
        self.work.fill()
        self.work.open()
        processes.require_file(self._command, self._folder())
        lock = self._installed.lock
        if not lock and (requirements := self._requirements()) and (lock := stored_lock(config)) is None:
            publisher.write_lock(lock := requirements.resolve())
        start = publisher.store.start if publisher.store else None
        return {
            "address": address,
            "port": processes.free_port(),
            "start": start,
            "restarts": (config.attempt or 0)
            + config.earlier_rounds
            + max(config.round, start.serial if start else 0),
            "lock": lock,
            "checkpoint": saved and {"location": point.borrowed_from or config.folder, "name": saved.name},
        }

    def _project(self) -> Path | None:
        return self.work.path if code.has_code_to_unpack(self._config) else code.folder_in_place(self._config)

    def _folder(self) -> Path:
        """Where the command runs. An image's own script stays where the image has it."""
        if project := self._project():
            return project
        stays = self._config.mode != "pod" or processes.names_something_in(self._command, Path.cwd())
        return Path.cwd() if stays else self.work.path

    def _requirements(self) -> Requirements:
        python = processes.python_of(self._command, self._config)
        stated = self._config.spec.requirements
        return Requirements(stated, project=self._project(), python=python, scratch=self._scratch)
