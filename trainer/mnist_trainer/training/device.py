"""All that differs between a CPU and a GPU."""

import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch

from mnist_api.failure import TrainingError
from mnist_api.reasons import Reason
from mnist_api.recipe import BUILT_IN_MODELS, DEFAULT_MODEL
from mnist_api.worker import one_line
from mnist_runtime.seeds import seed_host
from mnist_trainer.config import TrainerConfig

_OLDEST_DRIVER = {"12": 525, "13": 580}  # by CUDA's major version
_LARGE_SHARE = 0.125


def open_device(config: TrainerConfig, local_rank: int) -> torch.device:
    if not config.spec.gpus_per_worker:
        return torch.device("cpu")
    found = torch.cuda.device_count() if torch.cuda.is_available() else 0
    index, needed = gpu_of_rank(config, local_rank, found=found)
    if found < needed:
        fix = "check the node's driver and device plugin" if config.mode == "pod" else "check nvidia-smi"
        if torch.version.cuda is None:
            fix = "install a CUDA build of torch"
        raise _old_driver(config) or TrainingError(
            Reason.GPU_UNAVAILABLE,
            f"worker {config.worker} needs {needed} GPU{'s' if needed > 1 else ''} and finds {found}: {fix}, "
            "or set gpusPerWorker to 0 to train on the CPU",
        )
    device = torch.device("cuda", index)
    _repeat_exactly(config.spec.recipe.model or DEFAULT_MODEL)
    try:
        torch.cuda.set_device(device)
        torch.ones(1, device=device).add_(1).item()  # a kernel, which this build may lack for this GPU
    except RuntimeError as error:
        raise _old_driver(config) or _unusable(config, index, error) from None
    torch.set_float32_matmul_precision("high")
    return device


def _repeat_exactly(model: str) -> None:
    # cuDNN's timing of algorithms would choose differently at each start, and a resume would not be exact.
    torch.backends.cudnn.benchmark = False
    torch.backends.cudnn.deterministic = True
    os.environ.setdefault("NCCL_ALGO", "^NVLS,NVLSTree")  # a switch adds in no fixed order
    if model not in BUILT_IN_MODELS:  # ours have no atomics, and this imports torch's compiler
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True, warn_only=True)
        torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]


def _old_driver(config: TrainerConfig) -> TrainingError | None:
    installed, needed = driver_version(), _OLDEST_DRIVER.get((torch.version.cuda or "").partition(".")[0], 0)
    if installed is None or int(installed.partition(".")[0]) >= needed:
        return None
    return TrainingError(
        Reason.GPU_UNAVAILABLE,
        f"worker {config.worker} has NVIDIA driver {installed}, and this torch, built for CUDA "
        f"{torch.version.cuda}, needs {needed} or newer: update the driver, or use a torch for an older CUDA",
    )


def _unusable(config: TrainerConfig, index: int, error: RuntimeError) -> TrainingError:
    cause = one_line(str(error).strip().partition("\n")[0], 200)
    fix = "use a torch that is built for this GPU" if "no kernel image" in cause else "check nvidia-smi there"
    return TrainingError(
        Reason.GPU_UNAVAILABLE, f"worker {config.worker} cannot use GPU {index} ({cause}): {fix}"
    )


def driver_version() -> str | None:
    if sys.platform != "linux":
        return None
    import pynvml

    try:
        pynvml.nvmlInit()
        return f"{pynvml.nvmlSystemGetDriverVersion()}"
    except pynvml.NVMLError:  # no driver, another maker's GPU, or a pod without the utility capability
        return None


@contextmanager
def full_precision(device: torch.device) -> Iterator[None]:
    """Without TF32, so that a score is what a user of model.pt gets on any machine."""
    if device.type != "cuda":
        yield
        return
    cudnn: Any = torch.backends.cudnn
    switches = torch.backends.cuda.matmul, cudnn.conv, cudnn.rnn
    with ExitStack() as undo:
        for each in switches:
            undo.callback(setattr, each, "fp32_precision", each.fp32_precision)
        # torch also has two older switches, and refuses to read one that disagrees with those above.
        # They are kept in step, unless the model's code has parted them already.
        with suppress(RuntimeError):
            undo.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
            torch.set_float32_matmul_precision("highest")
        with suppress(RuntimeError):
            undo.callback(setattr, cudnn, "allow_tf32", cudnn.allow_tf32)
            cudnn.allow_tf32 = False
        for each in switches:
            each.fp32_precision = "ieee"
        yield


def is_large(network: torch.nn.Module, device: torch.device) -> bool:
    """Whether a whole copy with its gradients might not fit beside the activations."""
    size = sum(each.nbytes for each in network.parameters() if not torch.nn.parameter.is_lazy(each))
    return (
        device.type == "cuda" and size > _LARGE_SHARE * torch.cuda.get_device_properties(device).total_memory
    )


def gpu_of_rank(config: TrainerConfig, local_rank: int, *, found: int) -> tuple[int, int]:
    """Its index among the visible ones, and how many must be visible."""
    if config.may_hide_gpus and found == 1:  # as under srun --gpus-per-task=1
        return 0, 1
    return local_rank, max(config.local_world_size, local_rank + 1)


def has_bf16(device: torch.device) -> bool:
    """In hardware. Emulated, it is slower than fp32."""
    if device.type == "cuda":
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    native = torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()
    return bool(
        native and torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported()
    )


def device_name(device: torch.device) -> str | None:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else None


def gpu_uuid(device: torch.device) -> str | None:
    """As NVML spells it."""
    return f"GPU-{torch.cuda.get_device_properties(device).uuid}" if device.type == "cuda" else None


def seed_generators(seed: int, device: torch.device) -> None:
    seed_host(seed)
    if device.type == "cuda":
        torch.cuda.default_generators[device.index].manual_seed(seed)
