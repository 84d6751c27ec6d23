"""The bytes of a rank's tensors in one save: which rank writes which, and their way into a file.

Two ranks' tensors are stored once only if they are the same. Small ones are compared by SHA-256. For large
ones that takes ten times as long as a copy, so only replicas are compared, which are the same by
construction. As a script can undo that, a checksum of all their bytes must agree too.
"""

import hashlib
import itertools
import math
from collections.abc import Iterator
from typing import IO, NamedTuple

import torch
from torch import Tensor

from mnist_runtime.digests import memory_of
from mnist_runtime.saving.buffer import Buffer

Location = tuple[int, int]
"""The rank whose file holds a tensor's bytes, and their offset in it."""
Offer = list[tuple[int | None, int, str | None]]
"""Of each of a rank's tensors: its number among the large replicas, its size, and its digest.

One without a digest is that rank's alone, unless it is a replica, which is taken to be like the others'.
"""
LARGE_STATE = 32 << 20
"""From here on, ranks divide what they have in common, and write it in the background."""
_LARGE_TENSOR = 128 << 10
_COLUMNS, _ROWS = 4093, 8
"""A block of 64-bit words. No matrix has a width that shares this prime."""
_ALIGNMENT = 64
_IN_A_TRANSFER = 256
_SMALL_PIECE, _LARGEST_PIECE = 4 << 20, 16 << 20


class Blob(NamedTuple):
    tensor: Tensor
    is_replica: bool
    is_frozen: bool
    """Whether it is likely to be the same in the next save. That decides only where it lies."""


class Share(NamedTuple):
    """What `divide` tells a rank."""

    locations: list[Location]
    common: dict[int, str]
    """The digest of each replica that it writes for all ranks."""


class Division(NamedTuple):
    """Of one save, as one rank sees it."""

    sizes: list[int]
    own: dict[int, int]
    """The offset of each blob that this rank writes, in rising order."""
    common: dict[int, str]

    @property
    def size(self) -> int:
        return max((offset + self.sizes[at] for at, offset in self.own.items()), default=0)

    def confirms(self, unread: set[int], buffer: Buffer) -> bool:
        """Whether the copies of these replicas are what all the other ranks have."""
        return unread <= self.common.keys() and all(
            _digest(_column_sums(buffer.content[self.own[at] :][: self.sizes[at]])) == self.common[at]
            for at in unread
        )


class Tensors:
    """Holds the live tensors, so copy, write or let go of them before the next step."""

    def __init__(self, blobs: list[Blob], rank: int) -> None:
        self._order = sorted(range(len(blobs)), key=lambda at: not blobs[at].is_frozen)
        self._blobs, self._rank = [blobs[at] for at in self._order], rank
        self._sizes = [each.tensor.nbytes for each in self._blobs]
        self.unread: set[int] = set()
        """The replicas that it has offered without a digest. Their copies have yet to be checked."""
        self.division = Division(self._sizes, {}, {})
        self.size = sum(self._sizes)
        self._gpus = {each.tensor.device for each in blobs if each.tensor.is_cuda}
        self.is_on_gpu = bool(self._gpus)

    def _await_gpus(self) -> None:
        """The script may have work on streams of its own."""
        for device in self._gpus:
            torch.cuda.synchronize(device)

    def share(self, world_size: int) -> int:
        """About how many bytes this rank will write."""
        common = sum(each.tensor.nbytes for each in self._blobs if each.is_replica)
        return self.size - common + (common // world_size if common >= LARGE_STATE else common)

    def large_on_host(self) -> set[tuple[int, int]]:
        """The address and the size of each tensor that `copies` has, here or on another rank."""
        return {(each.data_ptr(), each.nbytes) for each, *_ in self._blobs if _is_large_on_host(each)}

    def let_go(self) -> None:
        """Holds copies on the host from now on, so that the next step may begin."""
        self._await_gpus()
        on_host = _on_host(each.tensor for each in self._blobs)
        self._blobs = [
            Blob(content.clone() if tensor.is_cpu else content, *marks)
            for (tensor, *marks), content in zip(self._blobs, on_host, strict=True)
        ]
        self._gpus = set()

    def offer(self, *, alone: bool, last: Division | None = None) -> Offer:
        """It leaves unread what this rank wrote for all in the `last` save, as a CPU takes long for that."""
        self._await_gpus()
        were_common = last.common if last and last.sizes == self._sizes else {}
        numbers, read = dict[int, int](), list[int]()
        for at, (blob, size) in enumerate(() if alone else zip(self._blobs, self._sizes, strict=True)):
            if size >= _LARGE_TENSOR and blob.is_replica:
                numbers[at] = len(numbers)
            if at in numbers and at in were_common and blob.tensor.is_cpu:
                self.unread.add(at)
            elif at in numbers or size < _LARGE_TENSOR:
                read.append(at)
        tensors = ((at, self._blobs[at].tensor) for at in read)
        hashed = _on_host(_column_sums(_bytes_of(each)) if at in numbers else each for at, each in tensors)
        digests = dict(zip(read, map(_digest, hashed), strict=True))
        return [(numbers.get(at), size, digests.get(at)) for at, size in enumerate(self._sizes)]

    def take(self, share: Share) -> list[Location]:
        """Returns the locations in the order in which the blobs were given."""
        firsts = {offset: at for at, (rank, offset) in reversed([*enumerate(share.locations)])
                  if rank == self._rank and self._sizes[at]}  # fmt: skip
        own = {firsts[offset]: offset for offset in sorted(firsts)}
        self.division = Division(self._sizes, own, share.common)
        return [each for _, each in sorted(zip(self._order, share.locations, strict=True))]

    def pieces(self) -> list[int]:
        """The sizes in which to store the file. A tensor that has not changed gives the same pieces again."""
        ends, last = [0], None
        for at, offset in self.division.own.items():
            size, kind = self._sizes[at], self._blobs[at].is_frozen
            if offset > ends[-1] and (kind != last or max(size, offset - ends[-1]) >= _SMALL_PIECE):
                ends.append(offset)
            ends += range(offset + _LARGEST_PIECE, offset + size, _LARGEST_PIECE)
            last = kind
        ends += [self.division.size] if self.division.size > ends[-1] else []
        return [end - begin for begin, end in itertools.pairwise(ends)]

    def write(self, file: IO[bytes]) -> None:
        end, own = 0, self.division.own
        for offset, content in zip(own.values(), _on_host(self._blobs[at].tensor for at in own), strict=True):
            file.write(bytes(offset - end))
            file.write(memory_of(content))
            end = offset + len(content)

    def copy(self, buffer: Buffer) -> list[Tensor]:
        """Makes the buffer begin as the file does. Returns the copies of the large tensors on the host."""
        buffer.reserve(self.division.size, pinned=self.is_on_gpu)
        copies, end, content = [], 0, buffer.content
        self._await_gpus()
        with buffer.copying(self._gpus):
            for at, offset in self.division.own.items():
                tensor = self._blobs[at].tensor
                if offset > end:
                    content[end:offset] = 0
                end = offset + self._sizes[at]
                target = content[offset:end].copy_(_bytes_of(tensor), non_blocking=True)
                if _is_large_on_host(tensor):
                    copies.append(target.view(tensor.dtype))
        return copies


def divide(offers: list[Offer]) -> list[Share]:
    """Where each rank's tensors go. What ranks have in common is shared out, or if small left to the lowest.

    Tensors come in the same order in each save, so one that does not change stays where it was.
    """
    read = {(number, size): digest for offer in offers for number, size, digest in offer if digest}
    offers = [
        [(number, size, digest or (None if number is None else read.get((number, size))))
         for number, size, digest in offer]
        for offer in offers
    ]  # fmt: skip
    holders: dict[tuple[int | None, int, str | None], list[int]] = {}
    for rank, offer in enumerate(offers):
        for key in dict.fromkeys(each for each in offer if each[2]):
            holders.setdefault(key, []).append(rank)
    evenly = sum(size for (_, size, _), ranks in holders.items() if len(ranks) > 1) >= LARGE_STATE
    loads, owners = [0] * len(offers), {}
    for key, ranks in holders.items():
        is_shared_out = evenly and key[1] >= _LARGE_TENSOR
        owners[key] = owner = min(ranks, key=loads.__getitem__) if is_shared_out else ranks[0]
        loads[owner] += key[1] * is_shared_out
    places: dict[object, Location] = {}
    common: list[dict[int, str]] = [{} for _ in offers]
    for rank, offer in enumerate(offers):
        end = 0
        for at, key in enumerate(offer):
            number, size, digest = key
            if owners.get(key, rank) == rank and (name := key if digest else (rank, at)) not in places:
                places[name] = rank, end
                end += _ALIGNMENT * math.ceil(size / _ALIGNMENT)
                if digest and number is not None and len(holders[key]) == len(offers):
                    common[rank][at] = digest
    return [
        Share([places[key if key[2] else (rank, at)] for at, key in enumerate(offer)], common[rank])
        for rank, offer in enumerate(offers)
    ]


def dense_stride(tensor: Tensor) -> tuple[int, ...]:
    return (tensor if tensor.is_contiguous() else torch.empty_like(tensor, device="meta")).stride()


def _is_large_on_host(tensor: Tensor) -> bool:
    return tensor.is_cpu and tensor.nbytes >= _LARGE_TENSOR


def _bytes_of(tensor: Tensor) -> Tensor:
    """Without gaps, in its own memory format, and on its own device."""
    if not (count := tensor.numel()):
        return torch.empty(0, dtype=torch.uint8, device="cpu")
    if tensor.is_contiguous() and (tensor.is_cpu or tensor.is_cuda):
        return tensor.as_strided((count,), (1,)).view(torch.uint8)
    if tensor.stride() != (stride := dense_stride(tensor)):
        tensor = tensor.new_empty_strided(tensor.shape, stride).copy_(tensor)
    if not (tensor.is_cpu or tensor.is_cuda):
        tensor = torch.empty_strided(tensor.shape, stride, dtype=tensor.dtype, device="cpu").copy_(tensor)
    return tensor.as_strided((count,), (1,)).view(torch.uint8)


def _on_host(tensors: Iterator[Tensor]) -> Iterator[Tensor]:
    """The bytes of each. Small ones leave a GPU together, as each transfer waits for the device."""
    while batch := list(itertools.islice(tensors, _IN_A_TRANSFER)):
        small: dict[torch.device, list[int]] = {}
        for at, each in enumerate(batch):
            if each.is_cuda and 0 < each.nbytes < _LARGE_TENSOR:
                small.setdefault(each.device, []).append(at)
        for places in small.values():
            joined = torch.cat([_bytes_of(batch[at]) for at in places]).cpu()
            for at, part in zip(places, joined.split([batch[at].nbytes for at in places]), strict=True):
                batch[at] = part
        yield from (_bytes_of(each).cpu() for each in batch)


def _digest(content: Tensor) -> str:
    return hashlib.sha256(memory_of(content)).hexdigest()


def _column_sums(content: Tensor) -> Tensor:
    """The checksum of a large tensor: the sums of its 64-bit words by their column, and the last bytes."""
    content = content.clone() if content.storage_offset() % 8 else content
    in_rows = content.nbytes - content.nbytes % (8 * _COLUMNS)
    rows = content[:in_rows].view(torch.int64).view(-1, _COLUMNS)
    in_blocks = rows.shape[0] - rows.shape[0] % _ROWS
    sums = rows[:in_blocks].view(-1, _ROWS, _COLUMNS).sum(1).sum(0) + rows[in_blocks:].sum(0)
    return torch.cat([sums.view(torch.uint8), content[in_rows:]])
