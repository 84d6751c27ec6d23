"""What one process did and when, in seconds from its launch."""

import json
import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from mnist_store import open_folder, read_history

Clock = Callable[[float], float]
"""From the time of day to the seconds that a process has run by then."""


@dataclass(frozen=True, kw_only=True)
class Timeline:
    first_step: float
    images_per_second: float
    """By the wall clock, from the end of the first step on."""
    scores: list[tuple[float, float]]
    """The time and accuracy of each evaluation."""
    exit: float

    @property
    def accuracy(self) -> float:
        return self.scores[-1][1]

    @property
    def working_seconds(self) -> float:
        """From the end of the first step to the end of the last evaluation."""
        return self.scores[-1][0] - self.first_step


def of_trainer(folder: Path, clock: Clock) -> Timeline:
    history = read_history(open_folder(str(folder)))
    first, last = history[0], history[-2]  # the last step's row has the time of its evaluation
    return Timeline(
        first_step=clock(first.time),
        images_per_second=(last.samples_seen - first.samples_seen) / (clock(last.time) - clock(first.time)),
        scores=[(clock(row.time), row.accuracy) for row in history if row.accuracy is not None],
        exit=clock(math.inf),
    )


def of_baseline(output: str, clock: Clock) -> Timeline:
    events = [json.loads(each) for each in re.findall(r'\{"event".*?\}', output)]
    latest = {event["event"]: event for event in events}
    first, last = latest["first step"], latest["trained"]
    return Timeline(
        first_step=clock(first["time"]),
        images_per_second=last["images"] / (clock(last["time"]) - clock(first["time"])),
        scores=[(clock(event["time"]), event["accuracy"]) for event in events if "accuracy" in event],
        exit=clock(math.inf),
    )
