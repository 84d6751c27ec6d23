"""Times all-reduce within each node, between pairs of nodes, and over all."""

import time
from collections.abc import Sequence
from statistics import median

import torch
import torch.distributed as dist

from mnist_api.check import LinkReading
from mnist_trainer.probe.hardware import Hardware

_SMALL_TRIES, _LARGE_TRIES = 40, 7
# On a broken link, all the tries would take minutes and say no more than two.
_ENOUGH_SECONDS = 3


def turns(nodes: Sequence[str]) -> list[list[list[str]]]:
    """Groups of nodes, of which those of one turn share no node and are timed at once.

    Each node is paired with both its neighbours in a ring: a bad one is slow with both, a good one is not.
    """
    pairs = [[nodes[at], nodes[at + 1]] for at in range(len(nodes) - 1)]
    closing = [[nodes[0], nodes[-1]]] if len(nodes) > 2 else []
    ring = [pairs[::2], pairs[1::2], closing] if len(nodes) % 2 else [pairs[::2], pairs[1::2] + closing]
    everyone = [list(nodes)] if len(nodes) > 2 else []
    return [turn for turn in ([[node] for node in nodes], *ring, everyone) if turn]


def measure_links(hardware: Hardware, node_of: Sequence[str]) -> list[LinkReading]:
    """`node_of` is by rank. Returns the links that this rank is the first of."""
    links, rank = [], dist.get_rank()
    for turn in turns(sorted(set(node_of))):
        members = [[each for each, node in enumerate(node_of) if node in nodes] for nodes in turn]
        groups = [(ranks, hardware.group(ranks)) for ranks in members if len(ranks) > 1]
        ranks, group = next(((ranks, group) for ranks, group in groups if rank in ranks), ([], None))
        dist.barrier()
        figures = _time_group(hardware, group, len(ranks)) if group else None
        # Only some ranks of a group are the ones that cross to another node.
        transports: list[set[str]] = [set() for _ in node_of]
        dist.all_gather_object(transports, hardware.new_transports())
        if group:
            dist.destroy_process_group(group)
        if figures and rank == ranks[0]:
            link = LinkReading(
                nodes=sorted({node_of[each] for each in ranks}),
                ranks=len(ranks),
                transport=" + ".join(sorted({name for each in ranks for name in transports[each]})) or "NCCL",
                latency_seconds=figures[0],
                bytes_per_second=figures[1],
            )
            links.append(link)
    return links


def _time_group(hardware: Hardware, group: dist.ProcessGroup, size: int) -> tuple[float, float]:
    def seconds(numbers: int, tries: int) -> float:
        message, times = torch.zeros(numbers, device=hardware.device), list[float]()
        for _ in range(tries):
            # A vote that the sum brings to every rank, so that all stop after the same try.
            message[0] = sum(times) > _ENOUGH_SECONDS
            hardware.synchronize()
            begun = time.perf_counter()
            dist.all_reduce(message, group=group)
            hardware.synchronize()
            times.append(time.perf_counter() - begun)
            if message[0].item():
                break
        return median(times[2:] or times[1:])  # the first ones connect

    with hardware.limited():
        dist.all_reduce(torch.zeros(1, device=hardware.device), group=group)
    large = hardware.large_message_bytes
    latency = seconds(1, _SMALL_TRIES)
    with hardware.limited():  # a large message takes another algorithm, with connections of its own
        return latency, large * 2 * (size - 1) / size / seconds(large // 4, _LARGE_TRIES)
