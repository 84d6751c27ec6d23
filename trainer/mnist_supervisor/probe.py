"""A worker of `kubectl mnist check`: forks one rank for each device, and speaks for them to the operator.

Its ranks meet by themselves and keep nothing, so it needs no rounds, no folder and no watchdog.
"""

import multiprocessing
import os
import signal
import sys
from collections.abc import Callable
from multiprocessing.connection import Connection, wait
from multiprocessing.synchronize import Event
from pathlib import Path
from typing import NoReturn

from mnist_api.reasons import Reason
from mnist_api.worker import Heartbeat, Report, exit_code, one_line
from mnist_supervisor import host
from mnist_supervisor.config import WorkerConfig
from mnist_supervisor.health.explanations import explain, explain_death, explain_described, report
from mnist_supervisor.serve.http_server import Routes, serve

LoadProbe = Callable[[], Callable[[int, Event, Connection], None]]
"""Gives a rank's life. That sets the event once all have met, and sends its end as `describe` would."""


def supervise(config: WorkerConfig, report_file: Path, load: LoadProbe) -> NoReturn:
    stopped = f"worker {config.worker} was asked to stop"
    signal.signal(signal.SIGTERM, lambda *_: _end(report(Reason.INTERRUPTED, stopped), report_file))
    try:
        ending = _run_ranks(config, load)
    except Exception as error:
        ending = explain(error, f"worker {config.worker}", config)
    _end(ending, report_file)


def _run_ranks(config: WorkerConfig, load: LoadProbe) -> Report:
    rank_main = load()
    # Nothing so far has started CUDA or a thread, neither of which survives a fork.
    forks = multiprocessing.get_context("fork")
    met, ranks = forks.Event(), {}
    for rank in config.ranks:
        ours, theirs = forks.Pipe(duplex=False)
        (process := forks.Process(target=rank_main, args=(rank, met, theirs))).start()
        theirs.close()
        ranks[ours] = rank, process
    # The kubelet's probes and the operator are told what a trainer would tell them.
    routes = Routes(
        heartbeat=lambda: Heartbeat(stage="Training" if met.is_set() else "Rendezvous"), is_ready=met.is_set
    )
    serve(routes, config.metrics_port or 0, everywhere=bool(config.metrics_port))

    ending = report(Reason.COMPLETED, f"worker {config.worker} has been measured")
    while ranks:
        ready = wait(list(ranks))[0]
        assert isinstance(ready, Connection)
        rank, process = ranks.pop(ready)
        try:
            said = ready.recv()
        except EOFError:
            process.join()
            return _of_death(config, rank, process.exitcode or 0)
        own = explain_described(said, config.describe(rank), config)
        if own.reason != Reason.COMPLETED:
            return own.replace(message=one_line(own.message + said.get("detail", "")))
        ending = own.replace(result=said["result"]) if said["result"] else ending
    return ending


def _of_death(config: WorkerConfig, rank: int, code: int) -> Report:
    if code == -signal.SIGABRT and config.spec.gpus_per_worker:
        # NCCL's watchdog aborts the ranks that wait, not the one that they wait for.
        return report(
            Reason.PEER_LOST, f"{config.describe(rank)} gave up on an all-reduce: check the network"
        )
    return explain_death(code, config.describe(rank), config, oom_killed=host.oom_kills() > 0)


def _end(ending: Report, file: Path) -> NoReturn:
    for rank in multiprocessing.active_children():
        rank.kill()
    file.write_bytes(ending.encode())
    print(ending.message, flush=True)
    sys.stderr.flush()
    os._exit(exit_code(Reason(ending.reason)))
