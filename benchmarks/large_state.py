"""Saving and resuming gigabytes of state with steps(), against plain PyTorch. Two ranks, on the CPU.

With DEVICE=cuda they share the first GPU.
"""

import contextlib
import json
import math
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import median

import psutil

from benchmarks.table import Row
from mnist_runtime.spares import READY_NAME
from mnist_supervisor.ranks.command import HUGE_PAGES
from tests.programs import free_ports

TITLE = "Gigabytes of state"
_GIGABYTES = float(os.environ.get("GIGABYTES", 1.5))
_RUNS, _RESTARTS = 3, 3
_SAVES, _UNTIMED_SAVES = 6, 2  # of a run
_GRACE_SECONDS = 30
_SPARES_SECONDS = 60  # so the next crash comes within about a minute, ready or not
_SCRIPT = sys.executable, str(Path(__file__).with_name("baselines") / "large_script.py")
_VARIABLES = {"RES_OPTIONS": "attempts:0", "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
_VARIABLES |= {"NCCL_SOCKET_IFNAME": "lo"} | HUGE_PAGES


class _Run:
    """Follows what its processes print, and their memory."""

    def __init__(self, folder: Path, *starts: tuple[Sequence[str], dict[str, str]]) -> None:
        self._log, self.began, self.peak_bytes = Path(tempfile.mkstemp(dir=folder)[1]), time.time(), 0
        with self._log.open("a") as log:
            self._processes = [
                subprocess.Popen(
                    command, cwd=folder, env=os.environ | _VARIABLES | own, stdout=log, stderr=log
                )
                for command, own in starts
            ]

    def events(self, name: str) -> list[dict]:
        every = map(json.loads, re.findall(r'\{"event.*\}', self._log.read_text()))
        return [each for each in every if each["event"] == name]

    def await_more(self, name: str, count: int) -> None:
        self.await_event(name, count, since=time.time())

    def await_event(self, name: str, count: int, since: float = 0) -> dict:
        """Until both ranks have told of it so many times. Returns the later one's."""
        while True:
            has_ended = all(each.poll() is not None for each in self._processes)
            if len(found := [each for each in self.events(name) if each["time"] > since]) >= 2 * count:
                return found[2 * count - 1] if count else {}
            if has_ended:
                raise RuntimeError(f"it ended before {name!r}:\n{self._log.read_text()[-3000:]}")
            self._watch_memory()

    def _watch_memory(self) -> None:
        self.peak_bytes = max(self.peak_bytes, sum(map(_own_memory, self._family())))
        time.sleep(0.1)

    def await_spares(self) -> None:
        def count() -> int:
            with contextlib.suppress(psutil.Error):
                return sum(each.name() == READY_NAME for each in self._family())
            return 0

        deadline = time.monotonic() + _SPARES_SECONDS
        while count() < 2 and time.monotonic() < deadline:
            self._watch_memory()

    def slower_rank(self, name: str) -> list[float]:
        seconds = [each["seconds"] for each in self.events(name)]
        return list(map(max, seconds[::2], seconds[1::2]))

    def _family(self) -> list[psutil.Process]:
        family = []
        for each in self._processes:
            with contextlib.suppress(psutil.Error):
                family += [top := psutil.Process(each.pid), *top.children(recursive=True)]
        return family

    def wait(self) -> None:
        if any(each.wait() for each in self._processes):
            raise RuntimeError(self._log.read_text()[-3000:])

    def stop(self) -> float:
        """Returns the time of its last words."""
        for each in self._processes:
            each.terminate()
        for each in self._processes:
            each.wait()
        return self._log.stat().st_mtime

    def close(self) -> None:
        for each in self._family():
            with contextlib.suppress(psutil.Error):
                each.kill()
        for each in self._processes:
            each.wait()


def _own_memory(process: psutil.Process) -> int:
    """All but files' pages, which a pod is not killed for."""
    with contextlib.suppress(OSError):
        status = Path(f"/proc/{process.pid}/status").read_text()
        return sum(int(each) << 10 for each in re.findall(r"Rss(?:Anon|Shmem):\s+(\d+)", status))
    return 0


def _plain(folder: Path, saver: str, flags: list[str]) -> contextlib.closing[_Run]:
    command = [*_SCRIPT, f"--saver={saver}", f"--folder={folder}", f"--saves={_SAVES}", *flags]
    meeting = {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(free_ports("127.0.0.1", 1)[0]),
        "WORLD_SIZE": "2",
    }
    return contextlib.closing(_Run(folder, *((command, meeting | {"RANK": rank}) for rank in "01")))


def _ours(folder: Path, flags: list[str]) -> contextlib.closing[_Run]:
    """With a checkpoint after every step."""
    own = ["--gpus-per-worker=0", "--workers=2", "--output=run", f"--max-restarts={_RESTARTS}"]
    own += ["--checkpoint-every-steps=1", "--checkpoint-every-seconds=0"]
    command = [sys.executable, "-m", "mnist_trainer", *own, "--", *_SCRIPT, "--saver=steps", *flags]
    return contextlib.closing(_Run(folder, (command, {})))


def _restart_seconds(run: _Run, since: float, start: int) -> tuple[float, float]:
    """Until the first step of the `start`-th start begins, and until it ends. Without building the model."""
    built = run.await_event("built", start)
    began, ended = (
        run.await_event(name, 1, built["time"] - built["seconds"]) for name in ("step begins", "step ends")
    )
    return began["time"] - since - built["seconds"], ended["time"] - since - built["seconds"]


def _stop(kind: str, run: _Run, folder: Path, since: float) -> Row:
    """While the next checkpoint is on its way. A stop ends in time anyhow, so it must store a newer one."""
    run.await_event("saved", 1, since)
    asked, on_its_way = time.time(), run.events("step ends")[-1]["step"] + 1
    reported, ended = run.stop() - asked, time.time() - asked
    newest = max(folder.glob("run/checkpoints/*/*.ckpt"), key=lambda each: each.stem)
    is_stored = int(newest.stem.removeprefix("step-")) > on_its_way
    stored = newest.stat().st_mtime - asked if is_stored else math.inf
    return Row(
        what=f"A stop just after a resume, {kind}, to its report, against a pod's grace period",
        value=max(stored, reported) / _GRACE_SECONDS,
        at_most=1,
        detail=f"{reported:.1f} against {_GRACE_SECONDS} s; stored after {stored:.1f} s, "
        f"temporary files removed after {ended:.1f} s",
    )


def _timed_saves(run: _Run) -> list[tuple[float, float]]:
    """Each with its bare copy."""
    return [*zip(run.slower_rank("saved"), run.slower_rank("copied"), strict=False)][_UNTIMED_SAVES:_SAVES]


def _saves(kind: str, flags: list[str], folder: Path) -> Iterator[Row]:
    """The speed of the memory drifts within seconds, so each save counts as a multiple of its bare copy."""
    firsts, own, theirs, flags = [], [], [], [*flags, "--bare-copies"]
    for _ in range(_RUNS):
        with _ours(folder, flags) as ours:
            ours.await_event("saved", _SAVES)
            ours.stop()  # a kill would leave its files in the memory
        shutil.rmtree(folder / "run")
        with _plain(folder, "async", flags) as plain:
            plain.await_event("saves are over", 1)
            plain.wait()
        shutil.rmtree(folder / "async")
        firsts.append(ours.slower_rank("saved")[0])
        own += _timed_saves(ours)
        theirs += _timed_saves(plain)
    ratios, their_ratio = [save / copy for save, copy in own], median(save / copy for save, copy in theirs)
    (save, copy), (their_save, _) = (map(median, zip(*each, strict=True)) for each in (own, theirs))
    size = ours.events("copied")[0]["bytes"] / 1e9
    yield Row.of_repeats(
        ratios,
        what=f"A save of {size:.1f} GB a rank, {kind}, holds up the loop, against a bare copy",
        at_most=1.25,
        detail=f"{save:.3f} against {copy:.3f} s; a run's first takes {median(firsts):.2f} s",
    )
    yield Row.of_repeats(
        (each / their_ratio for each in ratios),
        what="The same, against `async_save`",
        at_most=None if "--fsdp" in flags else 1,
        detail=f"{save:.3f} against {their_save:.3f} s, which is {their_ratio:.2f} of its bare copies",
    )


def _crashes(kind: str, flags: list[str], folder: Path) -> Iterator[Row]:
    with _plain(folder, "async", flags) as plain:
        plain.await_event("saves are over", 1)
        plain.wait()
    cold, warm = [], []
    for _ in range(_RESTARTS):
        with _plain(folder, "load", flags) as loading:
            cold.append(_restart_seconds(loading, loading.began, 1))
    for file in (*folder.glob("*.pt"), *folder.glob("async/*")):
        file.unlink()
    with _ours(folder, flags) as ours:
        for start in range(2, 2 + _RESTARTS):
            ours.await_spares()
            ours.await_more("saved", _SAVES if start == 2 else 2)
            if start == 2:
                peak_bytes = ours.peak_bytes
            ours.await_more("step begins", 1)
            killed = time.time()
            os.kill(ours.events("built")[-1]["pid"], signal.SIGKILL)
            warm.append(_restart_seconds(ours, killed, start))
        stop = _stop(kind, ours, folder, killed)

    for at, (what, most) in enumerate(
        (("Kill to the next step", 0.5), ("The same, to that step's end", None))
    ):
        own, theirs = [each[at] for each in warm], median(each[at] for each in cold)
        yield Row.of_repeats(
            (each / theirs for each in own),
            what=what + ("" if at else f", {kind}, against a cold start with `torch.load`"),
            at_most=most,
            detail=f"{median(own):.2f} against {theirs:.2f} s",
        )
    yield stop
    yield Row(
        what=f"Peak memory, {kind}, against `async_save`",
        value=peak_bytes / plain.peak_bytes,
        at_most=1,
        detail=f"{peak_bytes / 1e9:.2f} against {plain.peak_bytes / 1e9:.2f} GB",
    )


def _frozen(flags: list[str], folder: Path) -> Iterator[Row]:
    with _ours(folder, [*flags, "--frozen=0.9"]) as ours:
        while len(saved := sorted(folder.glob("run/checkpoints/*/*.ckpt"))) < 2:
            ours.await_more("step ends", 1)
        files = [[each.stat() for each in path.parent.glob(f"{path.stem}.*")] for path in saved[:2]]
    first, later = ({each.st_ino: each.st_size for each in own} for own in files)
    written = sum(size for inode, size in later.items() if inode not in first)
    yield Row(
        what="With 90% of the state frozen, the bytes of a later save, against the first",
        value=100 * written / sum(first.values()),
        unit="%",
        at_most=15,
        detail=f"{written / 1e6:.0f} against {sum(first.values()) / 1e6:.0f} MB",
    )


def rows() -> Iterator[Row]:
    size = f"--gigabytes={_GIGABYTES}"
    for kind, flags in (("replicated", [size]), ("under FSDP2", [size, "--fsdp"])):
        with tempfile.TemporaryDirectory() as folder:
            yield from _saves(kind, flags, Path(folder))
            yield from _crashes(kind, flags, Path(folder))
    with tempfile.TemporaryDirectory() as folder:
        yield from _frozen([size], Path(folder))
