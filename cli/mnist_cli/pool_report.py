"""A check's report as text: the devices, the links, and last the findings."""

from mnist_api.check import LinkReading
from mnist_api.worker import one_line
from mnist_cli.text import table
from mnist_client.check.assessment import PoolReport, device_label
from mnist_client.messages import count


def report(pool: PoolReport) -> list[str]:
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
    links |= {
        f"between {' and '.join(node.between.nodes)}": node.between for node in pool.nodes if node.between
    }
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
