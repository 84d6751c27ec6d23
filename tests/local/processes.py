"""Starts real mnist-train processes, locally or as a pod's workers on loopback, and watches them."""

import contextlib
import functools
import json
import os
import re
import signal
import subprocess
import sys
import time
import urllib.error
import urllib.request
from pathlib import Path

import psutil

from mnist_api.names import API_VERSION, ASSIGNMENT_VARIABLE, KIND, PROGRESS_ROUTE
from mnist_api.worker import Heartbeat, Report
from mnist_runtime.spares import READY_NAME
from tests.programs import free_ports, is_spare

CODE = Path(__file__).with_name("code")
TRAIN = (sys.executable, "-m", "mnist_trainer")
SUPERVISE = (sys.executable, "-m", "mnist_supervisor")
SCRIPTS = Path(__file__).with_name("scripts")
PATIENCE_SECONDS = 240
_HTTP = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def toy(steps=200, *, model_args=None, **fields):
    """A spec whose steps cost next to nothing."""
    recipe = {"model": "toys:Toy", "maxSteps": steps, "epochs": 1000, "globalBatchSize": 60}
    return {"recipe": recipe | ({"modelArgs": model_args} if model_args else {})} | fields


def script(*words, **fields):
    """A spec that runs Python with these words. The first may name a file in SCRIPTS."""
    first = SCRIPTS / words[0] if (SCRIPTS / words[0]).exists() else words[0]
    own = {name: fields.pop(name) for name in ("code", "requirements") if name in fields}
    return {"script": {"command": [sys.executable, *map(str, (first, *words[1:]))], **own}} | fields


def halting():
    """A recipe whose workers hang, or are slow, where halting.py's variables say."""
    spec = toy(3, workers=2, recovery={"stallTimeoutSeconds": 5}, checkpoint={"everySteps": 2})
    spec["recipe"] |= {"model": "halting:Halting", "data": {"factory": "halting:data"}}
    return spec


def until(condition, what, context=lambda: ""):
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not (outcome := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}\n{context()}"
        time.sleep(0.02)
    return outcome


def trains_past_a_snapshot(worker, round_number=0):
    """The step that it had reached when a snapshot was still a second or more away."""
    first = worker.steps_in_round(round_number).first_step_time.timestamp()
    time.sleep(max(0, first + 3 - time.time()))
    step = worker.heartbeat().progress.step

    def has_saved(beat):
        return beat.account.lost_seconds.get("Saving", 0) > before and beat.progress.step > step

    before = worker.heartbeat().account.lost_seconds.get("Saving", 0)
    worker.reaches(has_saved, "a snapshot")
    return step


def files_in(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


class Trainer:
    """One supervisor with its ranks, in a process group of their own."""

    def __init__(self, command, *, folder, number, variables, terminal=None, fork=None):
        self._log, self._report = folder / f"{number}.log", folder / f"{number}.json"
        # torchrun's store would ask DNS for the name of the loopback address.
        defaults = {"OMP_NUM_THREADS": "1", "PYTHONPATH": str(CODE), "RES_OPTIONS": "attempts:0"}
        environment = os.environ | defaults | {name: str(value) for name, value in variables.items()}
        words = list(map(str, command))
        end = words.index("--") if "--" in words else len(words)
        words[end:end] = ["--report", str(self._report), "--metrics-port", "0"]
        with self._log.open("wb") as log:
            if fork and not terminal and tuple(words[:3]) in (TRAIN, SUPERVISE):
                self.process = fork(words, folder=folder, environment=environment, log=self._log)
                return
            self.process = subprocess.Popen(
                words,
                cwd=folder,
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=terminal or log,
                stderr=terminal or log,
                start_new_session=True,
            )

    @property
    def log(self):
        return self._log.read_text(errors="replace")

    @property
    def report(self):
        """From its report file, if it wrote one."""
        text = self._report.read_bytes() if self._report.exists() else None
        return Report.model_validate_json(text) if text else None

    def wait(self, condition, what):
        def holds():
            ended = self.process.poll() is not None
            outcome = condition()
            assert outcome or not ended, f"it ended before {what}:\n{self.log}"
            return outcome

        return until(holds, what, lambda: self.log)

    def says(self, pattern):
        return self.wait(lambda: re.search(pattern, self.log), f"saying {pattern}")

    def get(self, route):
        port = self.says(r"serving metrics on port (\d+)\n")[1]
        try:
            with _HTTP.open(f"http://127.0.0.1:{port}{route}", timeout=PATIENCE_SECONDS) as answer:
                return answer.status, answer.read().decode()
        except urllib.error.HTTPError as error:
            return error.code, ""

    def heartbeat(self):
        return Heartbeat.model_validate_json(self.get(PROGRESS_ROUTE)[1])

    def reaches(self, condition, what):
        return self.wait(lambda: condition(beat := self.heartbeat()) and beat, what)

    def passes_step(self, step):
        beat = self.reaches(lambda beat: beat.first_step_time and beat.progress.step >= step, f"step {step}")
        return beat.progress.step

    def ranks(self):
        """The processes of the current round."""
        return self._children(spares=False)

    def spares(self):
        return self._children(spares=True)

    def _children(self, *, spares):
        with contextlib.suppress(psutil.Error):
            fork_servers = psutil.Process(self.process.pid).children()
            children = (each for server in fork_servers for each in server.children())
            return sorted(
                (each for each in children if is_spare(each.pid) == spares), key=lambda each: each.pid
            )
        return []

    def has_spares_ready(self, count):
        def are_ready():
            with contextlib.suppress(psutil.Error):
                return [each.name() for each in self.spares()] == [READY_NAME] * count

        self.wait(are_ready, "its spares")

    def steps_in_round(self, number):
        def has_stepped(beat):
            return beat.first_step_time and (beat.rounds.count if beat.rounds else 0) == number

        return self.reaches(has_stepped, f"a step of round {number}")

    def rank_pid(self, rank):
        return int(self.says(rf"rank {rank} of \d+ is process (\d+),")[1])

    def signal_all(self, number):
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self.process.pid, number)

    def exit_code(self):
        until(lambda: self.process.poll() is not None, "the end", lambda: self.log)
        return self.process.returncode

    def ends(self, reason, code):
        assert self.exit_code() == code, self.log
        report = self.report
        assert report.reason == reason, self.log
        return report

    def completes(self):
        return self.ends("Completed", 0).result


class Trainers:
    def __init__(self, folder, parents=None):
        """With `parents`, of `tests.local.preloaded`, the trainers are their forks."""
        self.folder, self.parents = folder, parents
        self.started = []

    def start(self, command, terminal=None, spec=None, **variables):
        fork = self.parents and functools.partial(self.parents.start, spec=spec or {})
        place = {"folder": self.folder, "number": len(self.started)}
        self.started.append(Trainer(command, **place, variables=variables, terminal=terminal, fork=fork))
        return self.started[-1]

    def manifest(self, spec):
        path = self.folder / f"{len(self.started)}.yaml"
        path.write_text(
            json.dumps({"apiVersion": API_VERSION, "kind": KIND, "metadata": {"name": "run"}, "spec": spec})
        )
        return path

    def local(self, spec, *flags, **variables):
        return self.start([*TRAIN, "-f", self.manifest(spec), *flags], spec=spec, **variables)

    def worker(
        self, spec, index, *, port, attempt=0, grace=60, root="storage", saved=None, restarts=0, **variables
    ):
        assignment = {
            "namespace": "team",
            "name": "run",
            "uid": "1234",
            "attempt": attempt,
            "spec": spec,
            "storageRoot": root and (root if "://" in root else str(self.folder / root)),
            "folder": "team/run-1234",
            "resumeHint": "continue it with resumeFrom: team/run-1234",
            "graceSeconds": grace,
            "savedStep": saved,
            "restartsLeft": restarts,
        }
        variables |= {ASSIGNMENT_VARIABLE: json.dumps(assignment), "NODE_RANK": index}
        command = SUPERVISE if "script" in spec else TRAIN
        return self.start(command, spec=spec, MASTER_ADDR="127.0.0.1", MASTER_PORT=port, **variables)

    def pods(self, spec, **options):
        port = free_port()
        return [self.worker(spec, index, port=port, **options) for index in range(spec.get("workers", 1))]

    @property
    def pod_folder(self):
        return self.folder / "storage/team/run-1234"

    def kill_all(self):
        for trainer in self.started:
            if trainer.process.poll() is None:
                trainer.signal_all(signal.SIGKILL)
                trainer.process.wait()


def free_port():
    return free_ports("127.0.0.1", 1)[0]
