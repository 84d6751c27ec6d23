"""A verdict as text: the devices, the links, and last the findings."""

from mnist_api.check import LinkReading
from mnist_api.worker import one_line
from mnist_cli.text import count, table
from mnist_client.check.verdict import Verdict, device_label


def report(verdict: Verdict) -> list[str]:
    parts = [_devices(verdict), _links(verdict), _conclusion(verdict)]
    return [line for part in parts if part for line in ("", *part)][1:]


def _devices(verdict: Verdict) -> list[str]:
    kinds = {(each.kind, each.node, each.device) for each in verdict.findings}
    rows = [
        [
            node.name,
            label := device_label(reading),
            reading.device,
            reading.driver,
            f"{reading.compute_seconds * 1e3:.1f} ms" + " SLOW" * (("Straggler", node.name, label) in kinds),
            "DIFFER"
            if ("WeightsDiffer", node.name, label) in kinds
            else "agree"
            if _peers(verdict)
            else None,
        ]
        for node in verdict.nodes
        for reading in node.devices
    ]
    return table(["NODE", "ID", "DEVICE", "DRIVER", "COMPUTE/STEP", "WEIGHTS"], rows)


def _peers(verdict: Verdict) -> bool:
    return sum(len(node.devices) for node in verdict.nodes) > 1


def _links(verdict: Verdict) -> list[str]:
    links: dict[str, LinkReading] = {
        f"within {node.name}": node.within for node in verdict.nodes if node.within
    }
    links |= {
        f"between {' and '.join(node.between.nodes)}": node.between for node in verdict.nodes if node.between
    }
    if verdict.all_nodes:
        links[f"among all {len(verdict.all_nodes.nodes)} nodes"] = verdict.all_nodes
    rows = [
        [
            where,
            str(link.ranks),
            link.transport,
            f"{link.latency_seconds * 1e6:,.0f} µs",
            f"{link.bytes_per_second / 1e9:.3g} GB/s",
        ]
        for where, link in links.items()
    ]
    return table(["ALL-REDUCE", "RANKS", "TRANSPORT", "LATENCY", "BANDWIDTH"], rows)


def _conclusion(verdict: Verdict) -> list[str]:
    devices = [reading for node in verdict.nodes for reading in node.devices]
    kind = "GPU" if any(reading.uuid for reading in devices) else "worker"
    checked = f"{count(len(devices), kind)} on {count(len(verdict.nodes), 'node')}"
    if verdict.passed:
        return [f"PASS: {checked}"]
    lines = [
        one_line(
            f"{each.kind}: {', '.join(filter(None, (each.node, each.device))) or 'the pool'}: {each.message}"
        )
        for each in verdict.findings
    ]
    return [*lines, f"FAIL: {count(len(lines), 'finding')}; {checked if devices else 'nothing'} checked"]
