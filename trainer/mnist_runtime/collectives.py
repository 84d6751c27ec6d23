"""A rank's process groups: how many collectives it has begun in each, and which of them are not over."""

import contextlib
import functools
import json
import socket
import sys
import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any

_C10D = "torch.distributed.distributed_c10d"
_NO_TIMEOUT = timedelta(days=20)
_EAGER_SECONDS = 5
_UNREADABLE = (AttributeError, LookupError, RuntimeError, TypeError, ValueError)  # all this is private


def watch_groups(on_meeting: Callable[[], object]) -> None:
    """Lifts torch's default timeouts, and calls `on_meeting` when a group with peers is made.

    Those timeouts would end a long evaluation on one rank. One that the script names itself stays.
    """
    c10d: Any = sys.modules.get(_C10D)
    for name in ("default_pg_timeout", "default_pg_nccl_timeout"):
        if getattr(c10d, name, None):
            setattr(c10d, name, _NO_TIMEOUT)
    if not (make := getattr(c10d, "_new_process_group_helper", None)):
        return

    @functools.wraps(make)
    def make_and_tell(*arguments: Any, **options: Any) -> Any:
        if arguments and arguments[0] != 1:  # its size
            on_meeting()
        return make(*arguments, **options)

    c10d._new_process_group_helper = make_and_tell


def meet_promptly() -> None:
    """A rank that comes before rank 0 listens would sleep for about half a second in torch's back-off."""
    rendezvous: Any = sys.modules.get("torch.distributed.rendezvous")
    if not (make := getattr(rendezvous, "_create_c10d_store", None)):
        return

    @functools.wraps(make)
    def make_when_served(hostname: str, port: int, rank: int, *others: Any, **options: Any) -> Any:
        deadline = time.monotonic() + _EAGER_SECONDS
        while rank and _is_refused(hostname, port) and time.monotonic() < deadline:
            time.sleep(0.005)
        return make(hostname, port, rank, *others, **options)

    rendezvous._create_c10d_store = make_when_served


def _is_refused(address: str, port: int) -> bool:
    """A name, and any other failure, is left to torch."""
    try:
        family, kind, _, _, place = socket.getaddrinfo(
            address, port, type=socket.SOCK_STREAM, flags=socket.AI_NUMERICHOST
        )[0]
        with socket.socket(family, kind) as probe:
            probe.settimeout(1)
            probe.connect(place)
    except (OSError, TypeError, ValueError) as error:
        return isinstance(error, ConnectionRefusedError)
    return False


def begun() -> dict[str, int]:
    """By a key that all members of a group share, and no other group has."""
    counts = {}
    with contextlib.suppress(*_UNREADABLE):
        world = sys.modules[_C10D]._world
        for group, name in list(world.pg_names.items()):
            with contextlib.suppress(*_UNREADABLE):
                if len(ranks := world.pg_group_ranks[group]) > 1:
                    counts[f"{name}@{min(ranks)}"] = group._get_sequence_number_for_group()
    return counts


def unfinished(keys: list[str]) -> dict[str, tuple[int, str]]:
    """The number and the name of each group's oldest, where torch's flight recorder is on."""
    by_name = {key.rpartition("@")[0]: key for key in keys}
    oldest: dict[str, tuple[int, str]] = {}
    for recorder in ("_dump_fr_trace_json", "_dump_nccl_trace_json"):
        with contextlib.suppress(*_UNREADABLE):
            dump = getattr(sys.modules["torch"]._C._distributed_c10d, recorder)
            for entry in json.loads(dump(True, True)).get("entries", ()):
                if (key := by_name.get(entry["process_group"][0])) and not (
                    entry["retired"] or entry["is_p2p"]
                ):
                    name = entry["profiling_name"].rpartition(":")[2]
                    oldest.setdefault(key, (entry["collective_seq_id"], name))
    return oldest
