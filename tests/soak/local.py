"""Faults in workers on loopback. This module plays the operator: it starts an attempt when one has ended."""

import random
import signal
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPException

import psutil

from mnist_api.reasons import PERMANENT
from tests.local.processes import PATIENCE_SECONDS, Trainers, script, until
from tests.soak.campaign import CODE, DURING_RECOVERY, KINDS, Counts, Folder, hit, spec_of

_GRACE_SECONDS = 10
_FAULTS_IN_A_RUN = 40
_PACE = 0.1
# Weighted towards those that take little time.
FAULTS = {
    "rank killed": 50,
    "rank crashed": 22,
    "rank frozen": 8,
    "worker killed": 6,
    "fork server killed": 2,
    "worker evicted": 8,
    "worker cut off": 4,
}
_SHARES = {"ddp": 0.5, "deepspeed": 0.3, "script": 0.2}


class LocalRun:
    def __init__(self, kind, steps, folder, chance, *, save_seconds=(1, 60), stall_seconds=5, **variables):
        self._variables = variables
        folder.mkdir(parents=True)
        command = script(str(CODE / "soaked.py"))["script"]["command"]
        self._spec = spec_of(
            kind,
            steps,
            command=command,
            stall_seconds=stall_seconds,
            save_seconds=chance.choice(save_seconds),
        )
        self._trainers, self._chance = Trainers(folder), chance
        self._workers, self._cut_off, self._attempt = [], [], -1
        self.folder, self.outcomes, self.done = Folder(self._trainers.pod_folder), Counter(), False
        self._last_fault = 0

    @property
    def workers(self):
        return self._workers

    def disturb(self, fault, await_moment=lambda worker: True):
        """Whether it hit. `await_moment` may say that its moment has not come."""
        self._tend()
        worker = self._chance.choice(self._workers)
        pid, ranks = worker.process.pid, [each.pid for each in worker.ranks()]
        if not await_moment(worker):
            return False
        before = time.time()
        match fault:
            case "rank killed" | "rank crashed" | "rank frozen":
                number = {"killed": signal.SIGKILL, "crashed": signal.SIGSEGV, "frozen": signal.SIGSTOP}
                has_hit = bool(ranks) and hit(ranks[0], number[fault.split()[1]])
            case "worker killed":
                has_hit = hit(pid, signal.SIGKILL)
            case "fork server killed":
                has_hit = any(hit(each, signal.SIGKILL) for each in _descendants(pid)[:1])
            case "worker evicted":
                has_hit = hit(pid, signal.SIGTERM)
            case "worker cut off":
                # It lives on, and is thawed once the next attempt trains. One that is alone would only wait.
                family = [pid, *_descendants(pid)]
                if has_hit := self._has_met() and not self._cut_off and hit(pid, signal.SIGSTOP):
                    self._cut_off = [(worker, each) for each in family]
                    for each in family[1:]:
                        hit(each, signal.SIGSTOP)
        self._last_fault = before if has_hit else self._last_fault
        return has_hit

    def recover(self):
        """Until a round that began after the last fault has made a step."""
        published = self.folder.published

        def has_stepped():
            self._tend()
            beat = None if self.done else self._heartbeat()
            if beat and beat.first_step_time and beat.first_step_time.timestamp() > self._last_fault:
                assert beat.progress.step >= published, (
                    f"it went back behind the checkpoint of step {published}"
                )
                return True
            return self.done

        until(has_stepped, "a step", lambda: f"in {self._trainers.folder}")
        self._thaw()
        self.folder.check_checkpoints()

    def wait(self, seconds):
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline and not self.done:
            self._tend()
            time.sleep(0.02)

    def finish(self):
        (self._trainers.folder / "hurry").touch()
        self.recover()
        until(lambda: self._tend() or self.done, "the end", lambda: f"in {self._trainers.folder}")
        return self.folder.final_weights()

    def close(self):
        self._thaw()
        self._trainers.kill_all()

    def _has_met(self):
        beat = self._heartbeat()
        return bool(beat and beat.stage not in ("Starting", "Rendezvous"))

    def _heartbeat(self):
        first = self._workers[0]
        if "serving metrics" not in first.log or any(first is worker for worker, _ in self._cut_off):
            return None
        try:
            return first.heartbeat()
        except (OSError, HTTPException, ValueError):  # it has just ended
            return None

    def _thaw(self):
        for _, pid in self._cut_off:
            if psutil.pid_exists(pid):
                psutil.Process(pid).resume()
        self._cut_off = []

    def _tend(self):
        if self.done or (self._workers and all(each.process.poll() is None for each in self._workers)):
            return
        present = [each for each in self._workers if all(each is not worker for worker, _ in self._cut_off)]
        if not any(each.process.poll() == 0 for each in present):
            for worker in present:
                worker.process.terminate()
        for worker in present:
            worker.process.wait(PATIENCE_SECONDS)
        reports = [report for each in present if (report := each.report)]
        assert not [each for each in reports if each.reason in PERMANENT], (
            f"{self._trainers.folder}: {reports}"
        )
        rounds = max((each.rounds.count for each in reports if each.rounds), default=0)
        self.outcomes["restarts in place"] += rounds
        if any(each.result for each in reports):
            self.done = True
            return
        self._attempt += 1
        self.outcomes["new attempts"] += self._attempt > 0
        self._workers = self._trainers.pods(self._spec, restarts=10_000, **self._orders())

    def _orders(self):
        variables = {"PYTHONPATH": CODE, "PACE": _PACE, "HURRY": self._trainers.folder / "hurry"}
        return (
            variables
            | self._variables
            | {
                "attempt": self._attempt,
                "grace": _GRACE_SECONDS,
                "saved": self.folder.published or None,
            }
        )


def _descendants(pid):
    try:
        return [each.pid for each in psutil.Process(pid).children(recursive=True)]
    except psutil.Error:
        return []


def soak(folder, faults, *, seed=0, at_once=3, steps=1500, kinds=KINDS):
    counts = Counts()

    def run(kind, number, wanted):
        chance = random.Random(f"{seed} {kind} {number}")
        disturbed = LocalRun(kind, steps, folder / f"{kind}-{number}", chance)
        try:
            left, is_recovering = wanted, False
            while left:
                if not is_recovering:
                    disturbed.recover()
                # Now and then past the first snapshot.
                disturbed.wait(
                    chance.uniform(5, 7) if chance.random() < 0.08 and not is_recovering else chance.random()
                )
                assert not disturbed.done, f"{steps} steps were too few for {wanted} faults"
                [fault] = chance.choices(list(FAULTS), list(FAULTS.values()))
                if disturbed.disturb(fault):
                    counts.fault(fault, kind, during_recovery=is_recovering)
                    left -= 1
                is_recovering = chance.random() < DURING_RECOVERY
            return disturbed.finish()
        finally:
            disturbed.close()
            counts.add(disturbed.outcomes + Counter(runs=wanted > 0))

    def check(kind, number, wanted):
        weights = run(kind, number, wanted)
        assert weights == undisturbed[kind], f"{folder}/{kind}-{number} ended with other weights"
        print(
            f"{counts.faults.total()} faults so far; {kind} run {number} has the undisturbed weights",
            flush=True,
        )

    undisturbed = {kind: run(kind, "undisturbed", 0) for kind in kinds}
    shares = {kind: round(faults * _SHARES[kind] / sum(map(_SHARES.get, kinds))) for kind in kinds}
    runs = [
        (kind, at // _FAULTS_IN_A_RUN, min(_FAULTS_IN_A_RUN, share - at))
        for kind, share in shares.items()
        for at in range(0, share, _FAULTS_IN_A_RUN)
    ]
    with ThreadPoolExecutor(at_once) as pool:
        checks = [pool.submit(check, *each) for each in sorted(runs, key=lambda each: each[1])]
        for each in checks:
            each.add_done_callback(
                lambda done: done.exception() and print(f"FAILED: {done.exception()!r}", flush=True)
            )
    for each in checks:
        each.result()
    return counts
