"""One local run: its record, its process and its status. All is on disk, so any Python can take it up."""

import fcntl
import http.client
import json
import os
import re
import signal
import subprocess
import sys
import threading
import time
from contextlib import closing, suppress
from datetime import UTC, datetime
from pathlib import Path

from mnist_api.diagnosis import Diagnosis
from mnist_api.display import display
from mnist_api.errors import MnistError
from mnist_api.findings import all_findings, telling_ranks
from mnist_api.model import Json
from mnist_api.names import ASSIGNMENT_VARIABLE, DIAGNOSIS_SUFFIX, HISTORY_FOLDER, PROGRESS_ROUTE
from mnist_api.reasons import UNCHARGED, Reason
from mnist_api.rounds import Rounds
from mnist_api.status import Failure, Status, StorageStatus
from mnist_api.worker import Heartbeat, Report, one_line
from mnist_client.kube.runs import RunResource

RECORDS = ".runs"
_FORMAT = 1
_STOP_SECONDS = 60
_LOG_END_BYTES = 4 << 20
# With these, mnist-train would take itself for a pod's worker, or for a rank of whatever started this Python.
_OF_A_LAUNCHER = re.compile(
    rf"{ASSIGNMENT_VARIABLE}|(LOCAL_|PMIX?_)?RANK|WORLD_SIZE|OMPI_COMM_WORLD_\w+|PMI_(SIZE|FD)|SLURM_PROCID"
)


class LocalRun:
    def __init__(self, root: Path, name: str) -> None:
        self.name, self.folder, self.records = name, root / name, root / RECORDS / name
        self.log = self.records / "output.log"
        self._record, self._report = self.records / "run.json", self.records / "report.json"

    def create(self, resource: Json, folder: Path) -> None:
        """`folder` is where its relative paths begin."""
        self.records.mkdir(0o700, parents=True)  # it holds the spec with its secrets
        self.log.touch()
        self._write({"formatVersion": _FORMAT, "resource": resource, "folder": str(folder)})
        self._start_if_due()

    def edit(self, changes: Json) -> None:
        record = self._read()
        spec = record["resource"]["spec"]
        if all(spec.get(key) == value for key, value in changes.items()) and self.is_alive:
            return
        spec |= changes
        self.stop()
        self._write(record)
        self._start_if_due()

    @property
    def is_alive(self) -> bool:
        """The process holds a lock on its output, which is safe from a process id that is used again."""
        with suppress(FileNotFoundError), self.log.open("rb") as log:
            try:
                fcntl.flock(log, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                return True
        return False

    def stop(self) -> None:
        """Ends the process, which saves first."""
        if self.is_alive:
            with suppress(ProcessLookupError):
                os.kill(self._read()["pid"], signal.SIGTERM)
        deadline = time.monotonic() + _STOP_SECONDS
        while self.is_alive:
            if time.monotonic() > deadline:
                raise MnistError(f"{self.name} has not stopped: end process {self._read()['pid']}")
            time.sleep(0.05)

    def read(self) -> RunResource:
        is_alive, record = self.is_alive, self._read()
        spec = record["resource"]["spec"]
        status = self._running(record) if is_alive else self._ended(record)
        workers = spec.get("workers", 1)
        status = status.replace(
            storage=StorageStatus(folder=str(self.folder)),
            start_time=record.get("started") and datetime.fromisoformat(record["started"]),
            workers=workers if is_alive else 0,
            ready_workers=workers if status.phase == "Running" else 0,
        )
        status = status.replace(display=display(status, workers))
        return RunResource(record["resource"] | {"status": status.to_json()})

    def log_end(self) -> str:
        """The last few megabytes that its last process has printed."""
        with self.log.open("rb") as log:
            log.seek(max(self._read().get("offset", 0), self.log.stat().st_size - _LOG_END_BYTES))
            return log.read().decode(errors="replace")

    def _start_if_due(self) -> None:
        record, report = self._read(), self._read_report()
        spec = dict(record["resource"]["spec"])
        if spec.pop("suspend", False) or (report and report.result):
            return
        manifest = self.records / "manifest.json"
        manifest.write_text(json.dumps(record["resource"] | {"spec": spec}))
        self._report.unlink(missing_ok=True)
        paths = f"--file={manifest}", f"--output={self.folder}", f"--report={self._report}"
        with self.log.open("ab") as log:
            fcntl.flock(log, fcntl.LOCK_EX)
            offset = log.tell()
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", "mnist_trainer", *paths, "--metrics-port=0"],
                cwd=record["folder"],
                env=_environment(),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,  # Ctrl-C ends a wait, and not the run
            )
        threading.Thread(target=process.wait, daemon=True).start()
        started = record.get("started") or datetime.now(UTC).isoformat()
        self._write(record | {"pid": process.pid, "offset": offset, "started": started})

    def _running(self, record: Json) -> Status:
        with self.log.open("rb") as log:
            log.seek(record.get("offset", 0))
            port = re.search(rb"(?m)^serving metrics on port (\d+)\n", log.read(1 << 16))
        beat = _heartbeat(int(port[1])) if port else None
        if beat is None or beat.stage in ("Starting", "Rendezvous"):
            message = "the workers are starting"
            status = Status(phase="Starting", reason=Reason.STARTING_WORKERS, message=message)
            return _with_progress(status, self._read_report() or beat)
        status = Status(phase="Running", reason=Reason.TRAINING, message="training on this machine")
        return _with_progress(status, beat)

    def _ended(self, record: Json) -> Status:
        report = self._read_report()
        if report and report.result:
            phase = "Succeeded" if report.reason == Reason.COMPLETED else "Failed"
            status = Status(phase=phase, reason=report.reason, message=report.message, result=report.result)
        elif record["resource"]["spec"].get("suspend"):
            status = Status(phase="Suspended", reason=Reason.SUSPENDED, message="resume() goes on with it")
        elif report:
            status = Status(phase="Failed", reason=report.reason, message=report.message)
        elif "pid" not in record:
            return Status(phase="Pending", reason=Reason.CREATING, message="creating the workers")
        else:
            last = one_line(self.log.read_text(errors="replace").strip().rpartition("\n")[2], 300)
            message = f"its process ended after printing {last!r}: resume() goes on from its last checkpoint"
            status = Status(phase="Failed", reason=Reason.KILLED, message=message)
        if report is None:
            return self._with_diagnosis(status)
        ended = report.time if status.finished else None
        return _with_progress(status.replace(completion_time=ended), report)

    def _with_diagnosis(self, status: Status) -> Status:
        """A process that was killed leaves no report, so what it knew is only in the run's folder."""
        with suppress(OSError, ValueError):
            newest = max((self.folder / HISTORY_FOLDER).glob(f"*{DIAGNOSIS_SUFFIX}"))
            left = Diagnosis.model_validate_json(newest.read_bytes())
            times = telling_ranks(left.ranks, left.findings)
            return status.replace(progress=left.progress, findings=left.findings, rank_times=times)
        return status

    def _read_report(self) -> Report | None:
        with suppress(FileNotFoundError, ValueError):
            return Report.model_validate_json(self._report.read_bytes())
        return None

    def _read(self) -> Json:
        try:
            record: Json = json.loads(self._record.read_bytes())
        except ValueError:
            raise MnistError(f"{self._record} is damaged: remove its folder") from None
        if record.get("formatVersion") != _FORMAT:
            raise MnistError(f"{self._record} has a newer format: use the client that wrote it")
        return record

    def _write(self, record: Json) -> None:
        (aside := self._record.with_suffix(".partial")).write_text(json.dumps(record))
        aside.replace(self._record)


def _environment() -> dict[str, str]:
    variables = {name: value for name, value in os.environ.items() if not _OF_A_LAUNCHER.fullmatch(name)}
    # A notebook's environment need not be on PATH, and its `python` is the one that a script means.
    folders = str(Path(sys.executable).parent), os.environ.get("PATH", os.defpath)
    return variables | {"PATH": os.pathsep.join(folders)}


def _with_progress(status: Status, latest: Heartbeat | Report | None) -> Status:
    if latest is None:
        return status
    rounds, result = latest.rounds or Rounds(), status.result
    # A report that was too long has these only in its result.
    resume = latest.resume or (result.resume if result else None)
    measured = latest.findings or (result and result.findings) or []
    findings = all_findings(measured, account=latest.account, resume=resume, non_finite=latest.non_finite)
    charged = sum(times for cause, times in rounds.by_cause.items() if cause not in UNCHARGED)
    return status.replace(
        progress=latest.progress,
        checkpoint=latest.checkpoint,
        resume=resume,
        findings=findings,
        rank_times=telling_ranks(latest.rank_times or [], findings),
        non_finite=latest.non_finite,
        tracking=latest.tracking,
        first_step_time=latest.first_step_time,
        goodput=latest.account and latest.account.goodput,
        time_spent=latest.account,
        restarts=charged,
        restarts_in_place=charged,
        restarts_by_cause=rounds.by_cause,
        last_failure=_last_failure(status, latest),
    )


def _last_failure(status: Status, latest: Heartbeat | Report) -> Failure | None:
    if status.phase == "Failed" and isinstance(latest, Report):
        step = latest.progress.step if latest.progress else None
        return Failure(reason=latest.reason, message=latest.message, attempt=0, step=step, time=latest.time)
    if not (latest.rounds and latest.rounds.recent):
        return None
    last = latest.rounds.recent[-1]
    return Failure(reason=last.reason, message=last.message, attempt=0, step=last.step, time=last.time)


def _heartbeat(port: int) -> Heartbeat | None:
    with (
        suppress(OSError, ValueError, http.client.HTTPException),
        closing(http.client.HTTPConnection("127.0.0.1", port, timeout=5)) as connection,
    ):
        connection.request("GET", PROGRESS_ROUTE)
        return Heartbeat.model_validate_json(connection.getresponse().read())
    return None
