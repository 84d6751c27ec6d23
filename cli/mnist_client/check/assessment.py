"""From readings to findings. Pure."""

from collections import Counter
from collections.abc import Iterator, Sequence
from statistics import median
from typing import Literal

from mnist_api.check import LinkReading, Reading
from mnist_api.model import Record
from mnist_client.check.request import Check
from mnist_client.messages import count

# A link with less than this share of what its like reach is broken, whatever the hardware.
_SLOW_LINK = 0.5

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
    """One thing that keeps a pool from passing. docs/plugin.md explains each kind."""

    kind: Kind
    node: str | None = None
    """Absent if it is about the pool."""
    device: str | None = None
    """As the report's table names it."""
    message: str


class NodeReport(Record):
    name: str
    devices: list[Reading]
    within: LinkReading | None = None
    between: LinkReading | None = None
    """The better of its links to two other nodes, so that a bad neighbour does not count against it."""


class PoolReport(Record):
    passed: bool
    findings: list[Finding]
    nodes: list[NodeReport]
    all_nodes: LinkReading | None = None


def assess(rounds: Sequence[Sequence[Reading]], so_far: Sequence[Finding], limits: Check) -> PoolReport:
    nodes = _by_node(rounds)
    links = [link for readings in rounds for reading in readings for link in reading.links]
    whole = next((link for link in links if len(link.nodes) == len(nodes) > 2), None)
    found = [
        each for readings in rounds for each in (*_stragglers(readings, limits), *_disagreements(readings))
    ]
    found = list({(each.kind, each.node, each.device): each for each in found}.values())
    findings = [*so_far, *found, *_slow_links(nodes, limits), *_shortfalls(nodes, whole, limits)]
    return PoolReport(passed=bool(nodes) and not findings, findings=findings, nodes=nodes, all_nodes=whole)


def device_label(reading: Reading) -> str:
    # A pod numbers only the GPUs that it was given, so the UUID is what finds one in nvidia-smi.
    return reading.uuid[:12] if reading.uuid else f"worker {reading.worker}"


def _by_node(rounds: Sequence[Sequence[Reading]]) -> list[NodeReport]:
    """A node's last round is the one with all its GPUs."""
    nodes: dict[str, NodeReport] = {}
    for readings in rounds:
        links = [link for reading in readings for link in reading.links]
        for name in {reading.node for reading in readings}:
            pairs = [link for link in links if name in link.nodes and len(link.nodes) == 2]
            earlier = nodes[name].between if name in nodes else None
            nodes[name] = NodeReport(
                name=name,
                devices=[reading.replace(links=[]) for reading in readings if reading.node == name],
                within=next((link for link in links if link.nodes == [name]), None),
                between=max(pairs, key=lambda link: link.bytes_per_second, default=earlier),
            )
    return [nodes[name] for name in sorted(nodes)]


def _about(reading: Reading, kind: Kind, message: str) -> Finding:
    return Finding(kind=kind, node=reading.node, device=device_label(reading), message=message)


def _stragglers(readings: Sequence[Reading], limits: Check) -> Iterator[Finding]:
    for reading in readings:
        times = sorted(each.compute_seconds for each in readings if each.device == reading.device)
        # The lower quartile, which holds even if most are slow.
        usual, own = times[(len(times) - 1) // 4], reading.compute_seconds
        if own > usual * limits.max_slowdown:
            message = (
                f"it computes a step in {own * 1e3:.1f} ms, {own / usual:.1f} times the "
                f"{usual * 1e3:.1f} ms of its peers: check its clocks, cooling and CPU share"
            )
            yield _about(reading, "Straggler", message)


def _disagreements(readings: Sequence[Reading]) -> Iterator[Finding]:
    fix = "check its memory and links for errors"
    broken = {each.non_finite_step for each in readings if each.non_finite_step is not None}
    for reading in readings:
        if reading.weights != (usual := _majority([each.weights for each in readings])):
            whose = "most others'" if usual else "another's, and no majority says which are right"
            yield _about(reading, "WeightsDiffer", f"its weights differ from {whose}: {fix}")
        # A wrong gradient reaches every rank, so the weights would still agree.
        peers = [each for each in readings if (each.device, each.driver) == (reading.device, reading.driver)]
        alike = [each.gradients for each in peers]
        usual = _majority(alike)
        if broken and reading.non_finite_step == min(broken):
            message = (
                f"its own gradients were not finite at step {min(broken)}: {fix}, and the model if all say so"
            )
            yield _about(reading, "WrongArithmetic", message)
        elif reading.gradients != usual and (usual or None not in alike):
            message = f"from the same input it gets other gradients than its peers: {fix}"
            yield _about(reading, "WrongArithmetic", message)


def _majority(values: Sequence[str | None]) -> str | None:
    value, votes = Counter(values).most_common(1)[0]
    return value if 2 * votes > len(values) else None


def _slow_links(nodes: Sequence[NodeReport], limits: Check) -> Iterator[Finding]:
    for side, words in (("within", "within the node"), ("between", "to other nodes")):
        links: dict[str, LinkReading] = {node.name: link for node in nodes if (link := getattr(node, side))}
        model = {node.name: node.devices[0].device for node in nodes}
        for name, link in links.items():
            peers = [other for owner, other in links.items() if owner != name and model[owner] == model[name]]
            alike = [other.bytes_per_second / 1e9 for other in peers if other.ranks == link.ranks]
            speed, least = link.bytes_per_second / 1e9, limits.min_bandwidth
            if least and speed < least:
                measure = f"below --min-bandwidth {least:g}"
            elif alike and speed < _SLOW_LINK * median(alike):
                measure = f"where its peers reach {median(alike):.3g}"
            else:
                continue
            message = (
                f"{speed:.3g} GB/s {words} over {link.transport}, {measure}: check the link and the transport"
            )
            yield Finding(kind="SlowLink", node=name, message=message)


def _shortfalls(nodes: Sequence[NodeReport], whole: LinkReading | None, limits: Check) -> Iterator[Finding]:
    """What comparing nodes with each other cannot find."""
    devices = [device for node in nodes for device in node.devices]
    if limits.expect_nodes and len(nodes) < limits.expect_nodes:
        message = f"{count(len(nodes), 'node')} took part, and --expect-nodes is {limits.expect_nodes}"
        yield Finding(kind="TooFewNodes", message=message)
    gpus = sum(device.uuid is not None for device in devices)
    if limits.expect_gpus and gpus < limits.expect_gpus:
        message = f"{count(gpus, 'GPU')} took part, and --expect-gpus is {limits.expect_gpus}"
        yield Finding(kind="TooFewGpus", message=message)
    if least := limits.min_bandwidth:
        if whole and (speed := whole.bytes_per_second / 1e9) < least:
            message = f"all nodes together reach {speed:.3g} GB/s, below --min-bandwidth {least:g}"
            yield Finding(kind="SlowPool", message=message)
        if len(devices) == 1:
            message = "--min-bandwidth cannot be checked on one device: add another"
            yield Finding(kind="SlowPool", message=message)
    if most := limits.max_step_ms:
        slow = [device.compute_seconds * 1e3 for device in devices if device.compute_seconds * 1e3 > most]
        if slow:
            message = f"{count(len(slow), 'device')} over --max-step-ms {most:g}, at up to {max(slow):.1f} ms"
            yield Finding(kind="SlowPool", message=message)
