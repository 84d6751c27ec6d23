"""One thing that keeps a pool from passing. docs/plugin.md explains each kind."""

from typing import Literal

from mnist_api.model import Record

Kind = Literal[
    "NeverJoined",
    "Failed",
    "Cordoned",
    "GpusBusy",
    "GpusMissing",
    "Straggler",
    "WeightsDiffer",
    "WrongArithmetic",
    "SlowLink",
    "SlowPool",
    "TooFewNodes",
    "TooFewGpus",
]


class Finding(Record):
    kind: Kind
    node: str | None = None
    """Absent if it is about the pool."""
    device: str | None = None
    """As the report's table names it."""
    message: str
