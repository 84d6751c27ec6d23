"""What the probe in a trainer pod tells `kubectl mnist check`: lines of JSON in worker 0's log.

A termination message is too small for a pool's readings.
"""

from typing import Final, Self

from mnist_api.model import Record

PROBE_MODULE: Final = "mnist_trainer.probe"
NODE_VARIABLE: Final = "MNIST_NODE_NAME"
_MARK = "mnist-check: "


class LinkReading(Record):
    """All-reduce among all the ranks of these nodes, as one of them timed it."""

    nodes: list[str]
    ranks: int
    transport: str
    latency_seconds: float
    """Of one number."""
    bytes_per_second: float
    """Bus bandwidth on a large message, as nccl-tests defines it, so it compares with a link's speed."""


class Reading(Record):
    """One rank's, which is one GPU's."""

    node: str
    worker: int
    local_rank: int
    device: str
    uuid: str | None = None
    driver: str | None = None
    steps: int
    compute_seconds: float
    """The mean forward and backward pass, without the wait for others."""
    weights: str
    """A digest of the parameters after training together."""
    gradients: str | None = None
    """A digest of a pass that every rank does alone on the same input. Absent if two tries differed."""
    non_finite_step: int | None = None
    """The first step at which this rank's own gradients were not finite."""
    links: list[LinkReading] = []
    """Those that this rank is the first of."""


class Message(Record):
    missing_workers: list[int] | None = None
    """Whenever it changes during the rendezvous."""
    reading: Reading | None = None

    def line(self) -> str:
        return _MARK + self.model_dump_json(by_alias=True, exclude_none=True)

    @classmethod
    def all_in(cls, log: str) -> list[Self]:
        # Anywhere in a line, as a model may have printed without ending its own.
        marked = [line.partition(_MARK)[2] for line in log.split("\n") if _MARK in line]
        return [cls.model_validate_json(text) for text in marked]
