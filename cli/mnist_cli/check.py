"""kubectl mnist check."""

from pathlib import Path
from typing import Any

import click

from mnist_api.check import LinkReading
from mnist_api.fields import parse_assignments
from mnist_api.names import GPU_RESOURCE
from mnist_api.terminal import table
from mnist_api.worker import one_line
from mnist_cli.options import output_option, pass_client, repeated_option, seconds
from mnist_cli.text import say, say_json
from mnist_client import Client
from mnist_client.check.assessment import PoolReport, device_label
from mnist_client.check.request import CPU_LOAD, GPU_LOAD, SETTABLE, Check
from mnist_client.messages import count

_COUNT, _POSITIVE = click.IntRange(1), click.FloatRange(0, min_open=True)


@click.command(context_settings={"show_default": True})
@click.option("-l", "--node-selector", metavar="LABELS", help="The nodes.  [default: all with GPUs]")
@click.option("--duration", type=seconds, default="30s", metavar="TIME", help="How long to train.")
@click.option("--expect-nodes", type=_COUNT, metavar="N", help="Fail if fewer nodes take part.")
@click.option("--expect-gpus", type=_COUNT, metavar="N", help="Fail if fewer GPUs take part, over all nodes.")
@click.option("--min-bandwidth", type=_POSITIVE, metavar="GB/S", help="Fail if any all-reduce is slower.")
@click.option(
    "--max-step-ms", type=_POSITIVE, metavar="MS", help="Fail if any device computes a step for longer."
)
@click.option(
    "--max-slowdown", type=click.FloatRange(1), default=1.3, metavar="X", help="What makes a straggler."
)
@click.option(
    "--join-timeout", type=seconds, default="10m", metavar="TIME", help="To pull the image and start."
)
@click.option(
    "--toleration", "tolerations", metavar="KEY", multiple=True, help="Bear the taints with this key."
)
@click.option("--include-cordoned", is_flag=True, help="Check cordoned nodes too.")
@click.option("--gpu-resource-name", default=GPU_RESOURCE, metavar="NAME", help="What stands for a GPU.")
@click.option("--cpu", is_flag=True, help="Check with CPU workers and gloo.")
@click.option("--workers-per-node", type=_COUNT, default=1, metavar="N", help="With --cpu.")
@click.option(
    "--model", metavar="NAME", help=f"The load.  [default: {GPU_LOAD[0]}; with --cpu, {CPU_LOAD[0]}]"
)
@click.option("--code", type=click.Path(path_type=Path), multiple=True, help="A Python file with that model.")
@click.option("--batch-size", type=click.IntRange(2), metavar="N", help="Images in one device's step.")
@repeated_option("--set", "fields", "PATH=VALUE", parse_assignments, f"Set {', '.join(SETTABLE)}.")
@output_option("json")
@pass_client
def check(client: Client, /, *, output: str | None, **options: Any) -> int:
    """Train on every GPU of a node pool, and name what is wrong.

    Exits 1 unless every matching node was checked and passed.
    """
    request = Check(**options)
    if request.cpu and request.expect_gpus:
        raise click.UsageError("A --cpu check uses no GPU: remove --expect-gpus.")
    if not request.cpu and request.workers_per_node > 1:
        raise click.UsageError(
            "A GPU check has one worker on each node: remove --workers-per-node, or add --cpu."
        )
    pool = client.check(request)
    if output:
        say_json(pool.to_json())
    else:
        say(*report(pool))
    return 0 if pool.passed else 1


def report(pool: PoolReport) -> list[str]:
    """The devices, the links, and last the findings."""
    parts = [_devices(pool), _links(pool), _conclusion(pool)]
    return [line for part in parts if part for line in ("", *part)][1:]


def _devices(pool: PoolReport) -> list[str]:
    kinds = {(each.kind, each.node, each.device) for each in pool.findings}
    devices = [reading for node in pool.nodes for reading in node.devices]
    agree, rows = "agree" if len(devices) > 1 else None, []
    for reading in devices:
        place = reading.node, device_label(reading)
        slow = " SLOW" if ("Straggler", *place) in kinds else ""
        step = f"{reading.compute_seconds * 1e3:.1f} ms{slow}"
        weights = "DIFFER" if ("WeightsDiffer", *place) in kinds else agree
        rows.append([*place, reading.device, reading.driver, step, weights])
    return table(["NODE", "ID", "DEVICE", "DRIVER", "COMPUTE/STEP", "WEIGHTS"], rows)


def _links(pool: PoolReport) -> list[str]:
    links: dict[str, LinkReading] = {f"within {node.name}": node.within for node in pool.nodes if node.within}
    pairs = [node.between for node in pool.nodes if node.between]
    links |= {f"between {' and '.join(link.nodes)}": link for link in pairs}
    if pool.all_nodes:
        links[f"among all {len(pool.all_nodes.nodes)} nodes"] = pool.all_nodes
    rows = []
    for where, link in links.items():
        latency = f"{link.latency_seconds * 1e6:,.0f} µs"
        bandwidth = f"{link.bytes_per_second / 1e9:.3g} GB/s"
        rows.append([where, str(link.ranks), link.transport, latency, bandwidth])
    return table(["ALL-REDUCE", "RANKS", "TRANSPORT", "LATENCY", "BANDWIDTH"], rows)


def _conclusion(pool: PoolReport) -> list[str]:
    devices = [reading for node in pool.nodes for reading in node.devices]
    kind = "GPU" if any(reading.uuid for reading in devices) else "worker"
    checked = f"{count(len(devices), kind)} on {count(len(pool.nodes), 'node')}"
    if pool.passed:
        return [f"PASS: {checked}"]
    lines = []
    for each in pool.findings:
        where = ", ".join(filter(None, (each.node, each.device))) or "the pool"
        lines.append(one_line(f"{each.kind}: {where}: {each.message}"))
    return [*lines, f"FAIL: {count(len(lines), 'finding')}; {checked if devices else 'nothing'} checked"]
