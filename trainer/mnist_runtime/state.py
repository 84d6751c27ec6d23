"""A rank's state in a file that it and its supervisor both map. It can be read after the rank has died."""

import bisect
import ctypes
import json
import math
import mmap
from pathlib import Path
from typing import Literal, get_args

RankStage = Literal["Starting", "Preparing", "Training", "Evaluating", "Saving", "Stopping"]
STAGES: tuple[RankStage, ...] = get_args(RankStage)
STEP_SECONDS_BUCKETS = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10, 60)
AWAITED_BYTES = 96
_GROUPS_BYTES, _GPU_BYTES = 2048, 48

_COUNTS = ("pid", "stage_index", "step", "first_step", "total_steps", "epoch", "total_epochs", "samples")
_SIGNS = ("heartbeat", "activity", "waiting", "may_spin", "stacks_asked")
_REQUESTS = ("stop_requested", "handles_stop", "saves_begun", "saves_ended", "profile_steps")
_PACE = ("snapshot_blocks", "restarts")
_DIAGNOSIS = ("loader_workers", "non_finite_step", "suspect_step", "first_seed")
TIME_PARTS = (
    *("data_seconds", "compute_seconds", "wait_seconds"),
    *("evaluating_seconds", "save_seconds", "other_seconds"),
)
"""They do not overlap."""
_TOTALS = (*TIME_PARTS, "step_seconds")
_TIMES = ("first_step_time", "last_step_time")
_CLOCKS = ("stuck_until", "next_snapshot", "seconds_before")
_FIGURES = (*_TIMES, "loss", "learning_rate", "test_loss", "accuracy")


class SharedRankState(ctypes.Structure):
    """Every number is one aligned word, so it needs no lock. A figure is NaN until it is known.

    | field | meaning |
    | stage_index | -1 until it names a stage, and until then it counts as Starting |
    | first_step | The step at `first_step_time` |
    | heartbeat | Counts up while the process is scheduled at all |
    | activity | Counts up with work that is no step, such as an evaluation |
    | waiting | Set while it waits for its peers |
    | awaited | The call in which it does, where its stack shows one. It counts only once it stays the same |
    | may_spin | Set while it stays in one call that may wait for a GPU, so that a busy core is no work |
    | gpu | The UUID of the GPU on which it has the most memory, once it uses one |
    | stuck_until | None of its threads can go on by itself before this `time.monotonic()` |
    | stacks_asked | Set by the supervisor, and cleared once the rank has written its stacks |
    | handles_stop | Set while it looks at `stop_requested`, and so needs no signal |
    | saves_begun, saves_ended | Checkpoints that it began to stage, and that the supervisor took over |
    | snapshot_blocks, next_snapshot | No snapshot is taken until the first is 0, nor before that time |
    | restarts, seconds_before | The run's so far, and how long it had run before this start |
    | profile_steps | Set from outside to ask for a trace of so many, and cleared once the rank has answered |
    | loader_workers | Of the DataLoader that it trains on, or -1 |
    | non_finite_step | The first step whose loss was not finite on this rank, until its weights prove fine |
    | suspect_step | Set by the supervisor, and cleared once the rank has got that far with finite weights |
    | first_seed | Stands for torch's at a script's first step, so it differs between starts without a seed |
    | step_seconds | The time in all the steps that `step_buckets` counts |
    """

    activity: int
    first_step_time: float
    step_seconds: float
    groups_json: bytes
    _fields_ = (
        *((name, ctypes.c_int64) for name in _COUNTS + _SIGNS + _REQUESTS + _PACE + _DIAGNOSIS),
        *((name, ctypes.c_double) for name in (*_TOTALS, *_FIGURES, *_CLOCKS)),
        ("step_buckets", ctypes.c_int64 * (len(STEP_SECONDS_BUCKETS) + 1)),
        ("awaited", ctypes.c_char * AWAITED_BYTES),
        ("gpu", ctypes.c_char * _GPU_BYTES),
        ("groups_json", ctypes.c_char * _GROUPS_BYTES),
    )

    @classmethod
    def blank(cls) -> "SharedRankState":
        return cls(stage_index=-1, loader_workers=-1, **dict.fromkeys(_FIGURES, math.nan))

    @classmethod
    def create(cls, path: Path) -> "SharedRankState":
        path.write_bytes(bytes(cls.blank()))
        return cls.open(path)

    @classmethod
    def open(cls, path: Path) -> "SharedRankState":
        with path.open("r+b") as file:
            return cls.from_buffer(mmap.mmap(file.fileno(), ctypes.sizeof(cls)))

    @property
    def stage(self) -> RankStage:
        return STAGES[max(0, int(self.stage_index))]

    def enter(self, stage: RankStage) -> None:
        self.stage_index = STAGES.index(stage)

    def figure(self, name: str) -> float | None:
        value: float = getattr(self, name)
        return value if math.isfinite(value) else None

    def show_work(self) -> None:
        self.activity += 1

    def show_groups(self, groups: list[tuple[str, int, int, str]]) -> None:
        """Each has a key, a count of collectives begun, and the oldest unfinished one's number and name."""
        while len(text := json.dumps(groups).encode()) >= _GROUPS_BYTES:
            groups = groups[:-1]
        if text != self.groups_json:
            self.groups_json = text

    def groups(self) -> list[tuple[str, int, int, str]]:
        """As of its last pause. None of them while they are being written."""
        try:
            return [(key, begun, number, name) for key, begun, number, name in json.loads(self.groups_json)]
        except (ValueError, TypeError):
            return []

    def count_duration(self, seconds: float) -> None:
        """Of one step."""
        self.step_buckets[bisect.bisect_left(STEP_SECONDS_BUCKETS, seconds)] += 1
        self.step_seconds += seconds

    def mark_step_time(self, ended: float) -> None:
        self.last_step_time = ended
        if math.isnan(self.first_step_time):
            self.first_step, self.first_step_time = self.step, ended
