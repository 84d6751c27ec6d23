"""Small exchanges that bring the ranks into agreement, or show that they differ."""

import zlib
from collections.abc import Iterable

import torch
import torch.distributed as dist
from torch import Tensor


def same_on_all_ranks(text: str, device: torch.device) -> bool:
    """By its checksum. Every rank gets the same answer."""
    digest = zlib.crc32(text.encode())
    dist.all_reduce(extremes := torch.tensor([digest, -digest], device=device), dist.ReduceOp.MAX)
    return not extremes.sum()


def copy_from_rank_0(tensors: Iterable[Tensor], group: dist.ProcessGroup | None = None) -> None:
    """In place, whatever their layout."""
    with torch.no_grad():
        for tensor in tensors:
            dist.broadcast(dense := tensor.contiguous(), src=0, group=group)
            tensor.copy_(dense)
