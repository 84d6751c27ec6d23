"""How each contender is started. docs/benchmarks.md gives the reasons for the settings."""

import os
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import psutil

from benchmarks.peers.step_log import RANKS, Step, read_steps
from tests.programs import free_ports

PEERS_PROGRAMS = Path(sys.prefix, "peers/bin")
_SCRIPT = Path(__file__).parents[1] / "baselines/recovering_script.py"
_RESTARTS = "--max-restarts=1000"
_PATIENCE_SECONDS = 180
_VARIABLES = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on Linux too, this makes Ray take loopback for its address
    "TORCHFT_USE_OTEL": "false",
    "GLOO_SOCKET_IFNAME": "lo",
    "RES_OPTIONS": "attempts:0",  # there is no name server to wait for
    "CUDA_VISIBLE_DEVICES": "",
}


@dataclass(eq=False)
class Contender:
    name: str
    folder: Path
    kills: list[float] = field(default_factory=list)
    _processes: list[psutil.Popen] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.folder.mkdir()

    def script(self, way: str) -> list[object]:
        return [_SCRIPT, way, self.folder / "steps.log"]

    def start(self, *command: object, **variables: str) -> None:
        inherited = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
        with (self.folder / "output.log").open("a") as output:
            process = psutil.Popen(
                list(map(str, command)),
                cwd=self.folder,
                env=inherited | _VARIABLES | {"TMPDIR": str(self.folder)} | variables,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
            )
        self._processes.append(process)

    def steps(self, rank: int = 0) -> list[Step]:
        return read_steps(self.folder / "steps.log", rank)

    def steps_since(self, began: float) -> list[Step]:
        return [step for step in self.steps() if step.ended >= began]

    def kill_a_rank(self) -> None:
        victim = psutil.Process(self.steps(RANKS - 1)[-1].pid)
        self.kills.append(time.time())
        victim.kill()

    def wait_for_all_ranks(self) -> None:
        """Until the last rank, which is the one that gets killed, has shared a step with the others."""
        since = time.time()
        self.wait_for(
            lambda: any(step.began > since and step.ranks == RANKS for step in self.steps(RANKS - 1)[-1:]),
            "a step of all ranks",
        )

    def wait_for(self, condition: Callable[[], object], what: str) -> None:
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while not condition():
            if time.monotonic() > deadline or any(each.poll() is not None for each in self._processes):
                output = (self.folder / "output.log").read_text(errors="replace")[-5000:]
                raise RuntimeError(f"{self.name} did not get to {what}: see {self.folder}\n{output}")
            time.sleep(0.5)

    def close(self) -> None:
        family = list(self._processes)
        for process in self._processes:
            with suppress(psutil.NoSuchProcess):
                family += process.children(recursive=True)
        for process in family:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        psutil.wait_procs(family, timeout=5)


def undisturbed(contender: Contender) -> None:
    contender.start(*_torchrun(sys.executable, RANKS), *contender.script("plain"))


def ours(contender: Contender) -> None:
    flags = f"--workers={RANKS}", "--output=run", _RESTARTS
    script = sys.executable, *contender.script("with_steps")
    contender.start(sys.executable, "-m", "mnist_trainer", *flags, "--", *script)


def ft_launcher(contender: Contender) -> None:
    contender.start(
        PEERS_PROGRAMS / "ft_launcher",
        f"--nproc-per-node={RANKS}",
        f"--rdzv-endpoint=127.0.0.1:{_free_port()}",
        "--local-addr=127.0.0.1",
        _RESTARTS,
        "--ft-initial-rank-heartbeat-timeout=60",
        "--ft-rank-heartbeat-timeout=10",
        "--ft-enable-nic-monitor=false",
        *contender.script("with_ft_launcher"),
    )


def ray_train(contender: Contender) -> None:
    # Without this file Ray asks the clouds' metadata services where it is, even with its statistics off.
    (contender.folder / "ray_bootstrap_config.yaml").write_text("max_workers: 0\n")
    contender.start(
        PEERS_PROGRAMS / "python",
        *contender.script("with_ray"),
        HOME=str(contender.folder),
        # A report waits until the controller has taken the one before. By default it looks every 2 s.
        RAY_TRAIN_HEALTH_CHECK_INTERVAL_S="0.5",
    )


def torchft(contender: Contender, *lighthouse_flags: str) -> None:
    address = f"127.0.0.1:{_free_port()}"
    advised = "--min_replicas=1", "--quorum_tick_ms=100", "--join_timeout_ms=10000"
    contender.start(PEERS_PROGRAMS / "torchft_lighthouse", f"--bind={address}", *advised, *lighthouse_flags)
    for group in range(RANKS):
        contender.start(
            *_torchrun(PEERS_PROGRAMS / "python", 1),
            _RESTARTS,
            *contender.script("with_torchft"),
            REPLICA_GROUP_ID=str(group),
            TORCHFT_LIGHTHOUSE=f"http://{address}",
        )


def _torchrun(python: object, ranks: int) -> list[object]:
    return [
        python,
        "-m",
        "torch.distributed.run",
        f"--nproc-per-node={ranks}",
        f"--master-port={_free_port()}",
    ]


def _free_port() -> int:
    return free_ports("127.0.0.1", 1)[0]
