"""Runs the probe on the pool, and again without the nodes that break it."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from mnist_api.check import Reading
from mnist_client.check.assessment import Finding, PoolReport, assess
from mnist_client.check.pool import find_pool
from mnist_client.check.probe_run import ProbeRun
from mnist_client.check.request import Check
from mnist_client.kube.connection import Connection
from mnist_client.messages import tell
from mnist_client.project.archive import Project
from mnist_client.project.config_map import create_config_map


def check_pool(cluster: Connection, request: Check) -> PoolReport:
    """A run has as many GPUs on each node. So all nodes first train together with the fewest that one has,
    and then those that have more train with their equals.
    """
    code = Project.read([Path(each) for each in request.code], as_modules=True) if request.code else None
    spec = request.spec(code)
    gpus, findings = find_pool(cluster, request)
    if code:
        create_config_map(cluster, code)
    rounds: list[list[Reading]] = []
    for number in sorted(set(gpus.values())):
        if number == min(gpus.values()):
            nodes = set(gpus)
        else:
            nodes = {each.node for readings in rounds for each in readings if gpus[each.node] == number}
        findings += _measure(partial(ProbeRun, cluster, request, spec, number), sorted(nodes), rounds)
    return assess(rounds, findings, request)


def _measure(
    probe: Callable[[list[str]], ProbeRun], nodes: list[str], rounds: list[list[Reading]]
) -> list[Finding]:
    """Adds the readings of the nodes that can train to `rounds`, and returns why the others cannot."""
    if not nodes:
        return []
    readings, findings = probe(nodes).measure()
    if readings:
        rounds.append(readings)
        return []
    if len(nodes) == 1:
        findings = [finding.replace(node=nodes[0]) for finding in findings]
    for finding in findings:
        tell(f"{f'Leaving out {finding.node}' if finding.node else 'Splitting the nodes'}: {finding.message}")
    if faulty := {finding.node for finding in findings} & set(nodes):
        return findings + _measure(probe, [node for node in nodes if node not in faulty], rounds)
    # All ranks wait when an all-reduce hangs, and none can say for whom.
    half = len(nodes) // 2
    in_halves = _measure(probe, nodes[:half], rounds) + _measure(probe, nodes[half:], rounds)
    together = f"{', '.join(nodes)} fail together, though each half of them works"
    return in_halves or [each.replace(message=f"{together}: {each.message}") for each in findings]
