"""A worker of a check: forks one rank for each device, and speaks for them to the operator."""

import argparse
import multiprocessing
import os
import signal
import sys
from multiprocessing.connection import Connection, wait
from multiprocessing.synchronize import Event
from pathlib import Path
from typing import NoReturn

from mnist_api.names import CODE_DIR_VARIABLE, CODE_MOUNT, TERMINATION_LOG
from mnist_api.reasons import Reason
from mnist_api.worker import Heartbeat, Report, exit_code
from mnist_supervisor import host
from mnist_supervisor.causes import explain, explain_death, report
from mnist_supervisor.http_server import serve
from mnist_trainer.config import TrainerConfig, read_config
from mnist_trainer.flags import parse_flags


class _Status:
    """What the kubelet's probes and the operator are told, as a trainer would tell it."""

    watchdog_alive = True

    def __init__(self, met: Event) -> None:
        self._met = met

    @property
    def met(self) -> bool:
        return self._met.is_set()

    def heartbeat(self) -> Heartbeat:
        return Heartbeat(stage="Training" if self.met else "Rendezvous")

    def metrics(self) -> bytes:
        return b""


def main() -> NoReturn:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, required=True, help="how long to train")
    parser.add_argument("--batch-size", type=int, required=True, help="images in one device's step")
    parser.add_argument("--report", type=Path, default=Path(TERMINATION_LOG), help="where the last words go")
    parser.add_argument("--metrics-port", help="the port for the kubelet's probes")
    flags = parser.parse_args()
    sys.path.append(os.environ.get(CODE_DIR_VARIABLE) or CODE_MOUNT)  # the files of `check --code`
    config = read_config(parse_flags([f"--metrics-port={flags.metrics_port}"] if flags.metrics_port else []))
    stopped = f"worker {config.worker} was asked to stop"
    signal.signal(signal.SIGTERM, lambda *_: _end(report(Reason.INTERRUPTED, stopped), flags.report))
    try:
        last_words = _supervise(config, seconds=flags.seconds, batch_size=flags.batch_size)
    except Exception as error:
        last_words = explain(error, f"worker {config.worker}", config)
    _end(last_words, flags.report)


def _supervise(config: TrainerConfig, *, seconds: float, batch_size: int) -> Report:
    host.prepare_for_torch(config.local_world_size, pod=True)
    # Only now, as numpy and torch read the number of threads when they load.
    from mnist_trainer.data.load import load_data
    from mnist_trainer.probe.rank import run_rank

    data = load_data(config.spec.recipe.data, config.data, ())

    # Nothing so far has started CUDA or a thread, neither of which survives a fork.
    forks = multiprocessing.get_context("fork")
    met, ranks = forks.Event(), {}
    for rank in config.ranks:
        ours, theirs = forks.Pipe(duplex=False)
        keywords = {"seconds": seconds, "batch_size": batch_size, "met": met, "supervisor": theirs}
        process = forks.Process(target=run_rank, args=(config, rank, data), kwargs=keywords)
        process.start()
        theirs.close()
        ranks[ours] = rank, process
    serve(_Status(met), config.metrics_port or 0, everywhere=bool(config.metrics_port))

    last_words = report(Reason.COMPLETED, f"worker {config.worker} has been measured")
    while ranks:
        ready = wait(list(ranks))[0]
        assert isinstance(ready, Connection)
        rank, process = ranks.pop(ready)
        try:
            words: Report = ready.recv()
        except EOFError:
            process.join()
            return _of_death(config, rank, process.exitcode or 0)
        if words.reason != Reason.COMPLETED:
            return words
        last_words = words if words.result else last_words
    return last_words


def _of_death(config: TrainerConfig, rank: int, code: int) -> Report:
    if code == -signal.SIGABRT and config.spec.gpus_per_worker:
        # NCCL's watchdog aborts the ranks that wait, not the one that they wait for.
        return report(
            Reason.PEER_LOST, f"{config.describe(rank)} gave up on an all-reduce: check the network"
        )
    return explain_death(code, config.describe(rank), config, oom_killed=host.oom_kills() > 0)


def _end(last_words: Report, file: Path) -> NoReturn:
    for rank in multiprocessing.active_children():
        rank.kill()
    file.write_bytes(last_words.encode())
    print(last_words.message, flush=True)
    sys.stderr.flush()
    os._exit(exit_code(Reason(last_words.reason)))


if __name__ == "__main__":
    main()
