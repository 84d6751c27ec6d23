"""What the machine or the container gives us: cores, memory, and a network interface."""

import contextlib
import ctypes
import ipaddress
import itertools
import os
import signal
import sys
from collections.abc import Iterator
from pathlib import Path

from mnist_api.names import CPU_REQUEST_VARIABLE

SHARED_MEMORY = Path("/dev/shm")
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
_prctl = ctypes.CDLL(None).prctl if sys.platform == "linux" else None
_UNLIMITED_BYTES = 1 << 60  # cgroup v1 spells "no limit" as a huge number


def prepare_for_torch(processes: int, *, pod: bool) -> None:
    """Sets what torch reads when it is imported."""
    os.environ["OMP_NUM_THREADS"] = str(thread_count(processes, pod=pod))
    os.environ.setdefault("USER", "mnist")  # torch names a cache after it, and a pod's uid has no name
    # Users' files often ask for CUDA at import, which must not start it before the ranks are forked.
    os.environ.setdefault("PYTORCH_NVML_BASED_CUDA_CHECK", "1")
    os.environ.setdefault("TORCH_DISABLE_NATIVE_JIT", "1")  # its Triton kernels need a C compiler


def thread_count(processes: int, *, pod: bool, root: Path = Path("/")) -> int:
    """For each process."""
    chosen = os.environ.get("OMP_NUM_THREADS", "")
    if chosen.isdecimal() and int(chosen):
        return int(chosen)
    return max(1, int(cores(pod=pod, root=root) // processes))


def cores(*, pod: bool, root: Path = Path("/")) -> float:
    """In a pod the visible cores are the node's, and say nothing of the pod's share."""
    visible = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    request = os.environ.get(CPU_REQUEST_VARIABLE, "")
    own = cpu_limit(root) or (int(request) if request.isdecimal() else 0) or (1 if pod else visible)
    return min(own, visible)


def cpu_limit(root: Path = Path("/")) -> float | None:
    return min(_cpu_limits(root).values(), default=None)


def limiting_cpu_stat(root: Path = Path("/")) -> Path | None:
    """The file that counts how long the tightest CPU limit has held us back."""
    limits = _cpu_limits(root)
    return min(limits, key=lambda folder: limits[folder]) / "cpu.stat" if limits else None


def throttled_seconds(stat: Path) -> float:
    counts = dict(itertools.pairwise(_words(stat)))
    return int(counts.get("throttled_usec", 0)) / 1e6 + int(counts.get("throttled_time", 0)) / 1e9


def _cpu_limits(root: Path) -> dict[Path, float]:
    limits = {}
    for folder in _cgroups("cpu", root):
        words = _words(folder / "cpu.max")
        words = words or _words(folder / "cpu.cfs_quota_us") + _words(folder / "cpu.cfs_period_us")
        if len(words) == 2 and words[0].isdecimal():
            limits[folder] = int(words[0]) / int(words[1])
    return limits


def memory_limit(root: Path = Path("/")) -> int | None:
    names = ("memory.max", "memory.limit_in_bytes")
    files = (folder / name for folder in _cgroups("memory", root) for name in names)
    limits = [int(word) for file in files for word in _words(file) if word.isdecimal()]
    return min((limit for limit in limits if limit < _UNLIMITED_BYTES), default=None)


def memory_headroom(root: Path = Path("/")) -> int | None:
    """What is left below the limit, with the page cache counted as used. None without a limit."""
    if (limit := memory_limit(root)) is None:
        return None
    for folder in _cgroups("memory", root):
        if words := _words(folder / "memory.current") or _words(folder / "memory.usage_in_bytes"):
            return limit - int(words[0])
    return 0


def memory_available(root: Path = Path("/")) -> int:
    """What could still be had, with the page cache counted as free."""
    import psutil

    available = int(psutil.virtual_memory().available)
    if (headroom := memory_headroom(root)) is None:
        return available
    counts = _memory_stat(root)
    cache = int(counts.get("active_file", 0)) + int(counts.get("inactive_file", 0))
    return min(available, headroom + cache)


def memory_in_use(root: Path = Path("/")) -> int | None:
    """By our own cgroup, without what the kernel can free."""
    counts = _memory_stat(root)
    if (private := counts.get("anon") or counts.get("rss")) is None:
        return None
    return int(private) + int(counts.get("shmem", 0))


def _memory_stat(root: Path) -> dict[str, str]:
    words = next(filter(None, (_words(each / "memory.stat") for each in _cgroups("memory", root))), [])
    return dict(itertools.pairwise(words))


def keep_freed_memory(largest_megabytes: int = 32) -> None:
    """glibc would hand a step's activations back to the kernel, and fault them in again at the next step."""
    if sys.platform == "linux" and (mallopt := getattr(ctypes.CDLL(None), "mallopt", None)):
        mallopt(_M_MMAP_THRESHOLD, largest_megabytes << 20)  # it allows 32 at most
        mallopt(_M_TRIM_THRESHOLD, 256 << 20)


def take_turns() -> None:
    """From now on this thread, and those that it starts, wake up without pushing another off its core.

    gloo's network thread spins on a lock. With every core busy it would displace the very thread that holds
    that lock, and spin for a whole time slice, which is as long as a small model's step.
    """
    if sys.platform == "linux":
        with contextlib.suppress(OSError):  # a sandbox may forbid it
            if os.sched_getscheduler(0) == os.SCHED_OTHER:
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def oom_kills(root: Path = Path("/")) -> int:
    """How many processes of our own cgroup the kernel has killed for memory."""
    for folder in _cgroups("memory", root):
        words = _words(folder / "memory.events") or _words(folder / "memory.oom_control")
        if count := dict(itertools.pairwise(words)).get("oom_kill"):
            return int(count)
    return 0


def process_state(pid: int) -> str:
    """In psutil's words, such as running, stopped or zombie. Empty once the process is gone."""
    import psutil

    try:
        return psutil.Process(pid).status()
    except psutil.Error:
        return ""


def send_signal(pid: int, number: int) -> bool:
    """Whether there was a process to get it. A negative `pid` is a process group."""
    try:
        os.kill(pid, number)
    except (ProcessLookupError, PermissionError):
        return False
    return True


def is_alive(pid: int) -> bool:
    return send_signal(pid, 0)


def end_with_parent() -> None:
    """Between fork and exec. A signal that is ignored or blocked would stay so in the new program."""
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    if _prctl:
        _prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL))


def adopt_orphans() -> None:
    """So that what a rank leaves behind is reaped, which nobody else in a container would do."""
    if _prctl:
        _prctl(_PR_SET_CHILD_SUBREAPER, 1)


def name_process(name: str) -> None:
    """For ps and top."""
    with contextlib.suppress(OSError):
        Path("/proc/self/comm").write_text(name)


def interface_variables(address: str) -> dict[str, str]:
    """NCCL would guess, and with several interfaces or hostNetwork may pick one that leads nowhere."""
    name = interface_of(address)
    return {"GLOO_SOCKET_IFNAME": name, "NCCL_SOCKET_IFNAME": f"={name}"} if name else {}


def prefer_interface(address: str) -> None:
    """For this process, unless the user has named another."""
    os.environ.update(interface_variables(address) | os.environ)


def interface_of(address: str) -> str | None:
    """The network interface that has this address. gloo would otherwise look up the host's name."""
    wanted = ipaddress.ip_address(address.partition("%")[0])
    wanted = getattr(wanted, "ipv4_mapped", None) or wanted
    if wanted.is_loopback:
        return "lo" if sys.platform == "linux" else "lo0"
    import psutil

    for name, entries in psutil.net_if_addrs().items():
        if any(entry.address.partition("%")[0] == str(wanted) for entry in entries):
            return name
    return None


def _words(path: Path) -> list[str]:
    try:
        return path.read_text().split()
    except OSError:
        return []


def _cgroups(controller: str, root: Path) -> Iterator[Path]:
    """Our own cgroup and then its parents, in v1 and v2. A container sees its own as the root."""
    for line in _words(root / "proc/self/cgroup"):
        _, controllers, path = [*line.split(":", 2), "", ""][:3]
        if not controllers or controller in controllers.split(","):
            mount = root / "sys/fs/cgroup" / (controller if controllers else "")
            own = Path(path.lstrip("/"))
            yield from (mount / folder for folder in (own, *own.parents) if ".." not in folder.parts)
