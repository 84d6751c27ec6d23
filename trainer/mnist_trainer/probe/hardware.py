"""What a rank runs on, and what its traffic goes over. All that differs between a CPU and a GPU."""

import os
import platform
import re
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import cast

import torch
import torch.distributed as dist

from mnist_trainer.probe.meeting import TIMEOUT
from mnist_trainer.training.device import device_name, driver_version, gpu_uuid

# As in "Channel 00/0 : 0[0] -> 8[0] [send] via NET/IB/0/GDRDMA", or "… via P2P/CUMEM/read".
_VIA = re.compile(r" via ((?:COLL)?NET/[^/\n]+|[A-Z0-9]+)(\S*)")


class Hardware:
    def __init__(self, device: torch.device, overdue: Callable[[], None] = lambda: None) -> None:
        """`overdue` is called from another thread when `limited` has lasted too long."""
        self._overdue = overdue
        self.device, self.on_gpu = device, device.type == "cuda"
        self.uuid = gpu_uuid(device)
        self.driver = (driver_version() or "unknown") if self.on_gpu else None
        self.large_message_bytes = 256 << 20 if self.on_gpu else 16 << 20  # enough for a link's full speed
        self._log = Path(tempfile.gettempdir(), f"nccl-{os.getpid()}.log")
        self._read = 0
        if self.on_gpu:  # NCCL tells its choice of transport only to its log
            os.environ.update(NCCL_DEBUG="INFO", NCCL_DEBUG_FILE=str(self._log))
            os.environ["NCCL_DEBUG_SUBSYS"] = "INIT,ENV,P2P,SHM"

    @property
    def name(self) -> str:
        if name := device_name(self.device):
            return name
        cpu = platform.machine()
        with suppress(OSError):
            if match := re.search(r"^model name\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE):
                cpu = match[1]
        threads = torch.get_num_threads()
        return f"{cpu}, {threads} thread{'s' if threads > 1 else ''}"

    def synchronize(self) -> None:
        if self.on_gpu:
            torch.cuda.synchronize(self.device)

    @contextmanager
    def limited(self) -> Iterator[None]:
        """Around a group's first collective. NCCL connects in it, outside the group's timeout."""
        timer = threading.Timer(TIMEOUT.total_seconds(), self._overdue)
        timer.daemon = True
        timer.start()
        try:
            yield
            self.synchronize()
        finally:
            timer.cancel()

    def group(self, ranks: list[int]) -> dist.ProcessGroup:
        """Every rank must call this, in the same order. Only members connect, at their first all-reduce."""
        return cast(dist.ProcessGroup, dist.new_group(ranks, TIMEOUT, "nccl" if self.on_gpu else "gloo"))

    def new_transports(self) -> set[str]:
        """Those of the connections that this rank has made since the last call."""
        if not self.on_gpu:
            return {"gloo/TCP"}
        log = self._nccl_log()
        fresh, self._read = log[self._read :], len(log)
        return transports_in(fresh)

    def last_warning(self) -> str | None:
        """NCCL's own words, which say more than torch's exception."""
        warnings = re.findall(r"NCCL WARN (.*)", self._nccl_log())
        return warnings[-1] if warnings else None

    def _nccl_log(self) -> str:
        return self._log.read_text(errors="replace") if self._log.exists() else ""


def transports_in(log: str) -> set[str]:
    return {f"{kind}/GDRDMA" if "GDRDMA" in detail else kind for kind, detail in _VIA.findall(log)}
