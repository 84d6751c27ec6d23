"""DistributedDataParallel without its import of torch._dynamo, which takes half as long again as torch.

DDP asks the compiler for one setting when it is built, and tells it of every forward pass. Neither matters
to a model with nothing compiled in it. This leans on two private names, so a test checks that the import
really stays away.
"""

import sys
from contextlib import AbstractContextManager, nullcontext
from types import SimpleNamespace
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel


class _Eager(DistributedDataParallel):
    def _inside_ddp_forward(self) -> AbstractContextManager[None]:  # type: ignore[override]
        return nullcontext()


def wrap(module: nn.Module, **options: Any) -> DistributedDataParallel:
    """Call it after a forward pass, by which a model that compiles anything has imported the compiler."""
    if "torch._dynamo" in sys.modules:
        return DistributedDataParallel(module, **options)
    settings = SimpleNamespace(get_optimize_ddp_mode=lambda: "ddp_optimizer")  # torch's default
    vars(torch)["_dynamo"] = SimpleNamespace(utils=settings)
    try:
        return _Eager(module, **options)
    finally:
        del vars(torch)["_dynamo"]
