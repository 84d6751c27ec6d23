"""Which rank writes which tensor, and that the bytes are the same on every way into a file."""

import io
import itertools
import random

import pytest
import torch

from mnist_runtime.digests import memory_of
from mnist_runtime.saving.buffer import Buffer
from mnist_runtime.saving.tensors import Blob, Tensors, divide
from mnist_store import open_folder
from mnist_store.parts import PartWriter

MIB = 1 << 18  # in floats


def save(ranks, buffers=None, last=None):
    """Each rank's Tensors, file and locations."""
    own = [Tensors(blobs, rank) for rank, blobs in enumerate(ranks)]
    buffers, last = buffers or [None] * len(own), last or [None] * len(own)
    offers = [each.offer(alone=False, last=last[at]) for at, each in enumerate(own)]
    locations = [each.take(answer) for each, answer in zip(own, divide(offers), strict=True)]
    files = []
    for each, buffer in zip(own, buffers, strict=True):
        if buffer:
            each.copy(buffer)
            files.append(bytes(memory_of(buffer.content[: each.division.size])))
        else:
            each.write(stream := io.BytesIO())
            files.append(stream.getvalue())
        assert sum(each.pieces()) == len(files[-1])
    return own, files, locations


def assert_each_gets_its_own(ranks, files, locations):
    for blobs, places in zip(ranks, locations, strict=True):
        for (tensor, *_), (owner, offset) in zip(blobs, places, strict=True):
            dense = torch.empty_like(tensor).copy_(tensor)
            assert files[owner][offset : offset + dense.nbytes] == bytes(memory_of(dense))


def are_confirmed(own, buffers):
    return all(each.division.confirms(each.unread, its) for each, its in zip(own, buffers, strict=True))


def replicas(tensors):
    return [Blob(each.clone(), is_replica=True, is_frozen=False) for each in tensors]


def test_large_replicas_are_divided_evenly_and_small_ones_left_to_the_lowest():
    for size, expected in ((4 * MIB, [12 << 20] * 3), (MIB, [9 << 20, 0, 0])):
        tensors = [torch.randn(size) for _ in range(9)]
        _, files, locations = save(ranks := [replicas(tensors) for _ in range(3)])
        assert list(map(len, files)) == expected
        assert_each_gets_its_own(ranks, files, locations)


def swap(flat, first, second):
    flat[[first, second]] = flat[[second, first]]


@pytest.mark.parametrize(
    "change",
    [
        lambda each: each.view(torch.int32)[0, 0].bitwise_xor_(1),
        lambda each: each.view(torch.int32)[-1, -1].bitwise_xor_(1),
        lambda each: each.view(torch.int32)[5, 2:6:2].add_(torch.tensor([1, -1], dtype=torch.int32)),
        lambda each: each[9, 1:5:2].neg_(),
        lambda each: swap(each.view(-1), 1000, 1002),
        lambda each: swap(each, 3, 4),
        lambda each: each.neg_(),
    ],
)
def test_replica_that_a_script_has_changed_on_one_rank_stays_that_ranks(change):
    torch.manual_seed(0)
    weights = torch.randn(1024, 1024)
    ranks = [replicas([weights]) for _ in range(2)]
    change(ranks[1][0].tensor)
    assert_each_gets_its_own(ranks, *save(ranks)[1:])


@pytest.mark.parametrize("changed", [None, *itertools.product(range(3), range(3))])
def test_replica_that_its_writer_has_not_read_is_confirmed_only_if_all_ranks_have_the_same(changed):
    tensors, buffers = [torch.randn(11 * MIB) for _ in range(3)], [Buffer() for _ in range(3)]
    ranks = [replicas(tensors) for _ in buffers]
    last = [each.division for each in save(ranks, buffers)[0]]
    if changed:
        ranks[changed[0]][changed[1]].tensor[7] += 1
    own, files, locations = save(ranks, buffers, last)
    assert [len(each.unread) for each in own] == [1, 1, 1]
    assert are_confirmed(own, buffers) == (changed is None)
    if changed is None:
        assert_each_gets_its_own(ranks, files, locations)


def test_large_tensors_that_are_no_replicas_are_never_taken_for_one():
    table = torch.zeros(MIB)
    _, files, _ = save([[Blob(table.clone(), is_replica=False, is_frozen=False)] for _ in range(2)])
    assert list(map(len, files)) == [table.nbytes] * 2


@pytest.mark.parametrize("seed", range(4))
def test_kept_buffer_holds_what_a_direct_write_gives_while_the_state_changes(seed):
    chance = random.Random(seed)
    torch.manual_seed(seed)
    kinds = [
        lambda: torch.randn(9 * MIB + 3),
        lambda: torch.randn(3, 64, 33, 33).to(memory_format=torch.channels_last),
        lambda: torch.randn(MIB + 1).bfloat16()[1:],
        lambda: torch.randn(700, 700)[:, ::2],
        lambda: torch.randn(7) > 0,
        lambda: torch.tensor(chance.random()),
        lambda: torch.empty(0, 3),
    ]
    marks = [(kind, chance.random() < 0.8, chance.random() < 0.3) for kind in kinds * 2]
    buffers, last = [Buffer(), Buffer()], None
    for number in range(4):
        ranks = [[Blob(kind(), *rest) for kind, *rest in marks]] * 2
        if number == 2:
            at = chance.randrange(4)
            ranks[1] = [*ranks[0][:at], Blob(marks[at][0](), *marks[at][1:]), *ranks[0][at + 1 :]]
        own, files, locations = save(ranks, buffers, last)
        if not are_confirmed(own, buffers):
            assert number == 2
            own, files, locations = save(ranks, buffers)
        last = [each.division for each in own]
        assert files == save(ranks)[1]
        assert_each_gets_its_own(ranks, files, locations)


@pytest.mark.parametrize("is_known", [True, False])
def test_unchanged_tensors_are_not_stored_again(tmp_path, is_known):
    """Small ones only if they are known to be frozen, as they share their pieces."""
    size = MIB // 4 if is_known else 4 * MIB
    blobs = [Blob(torch.randn(size), False, is_known and at % 10 != 3) for at in range(20)]
    writer, written = PartWriter(open_folder(str(tmp_path))), []
    for stem in "ab":
        [own], [file], _ = save([blobs])
        writer.write(stem, "file", io.BytesIO(file), own.pieces())
        written.append(
            sum(each.stat().st_size for each in tmp_path.glob(f"{stem}.*") if each.stat().st_nlink == 1)
        )
        for blob in blobs[3::10]:
            blob.tensor[-1] += 1
    assert written == [80 * size, 8 * size]
