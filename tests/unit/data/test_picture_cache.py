"""How much of the disk the fetched pictures may take. The disk's size is simulated."""

import os
import shutil
import tempfile
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from mnist_trainer.data.streaming.cache import PictureCache

SIZE, COUNT, TOTAL = 4096, 100, 1000 * 4096


def picture(row):
    return bytes([row]) * SIZE


@pytest.fixture
def disk(tmp_path, monkeypatch):
    """A node's, with room for 1,000 pictures. `others` is what the rest of the node has taken."""
    disk = SimpleNamespace(others=0)

    def taken():
        return sum(len(set(path.read_bytes()[::SIZE]) - {0}) for path in tmp_path.rglob("pictures"))

    disk.taken = taken
    monkeypatch.setenv("MNIST_DISK_LIMIT", str(TOTAL))
    monkeypatch.setattr(
        shutil,
        "disk_usage",
        lambda _: SimpleNamespace(total=TOTAL, free=TOTAL - SIZE * (disk.others + taken())),
    )
    return disk


def new_cache(folder):
    return PictureCache(np.full(COUNT + 1, SIZE), "s3://sets/leaves", folder)


def kept_after_an_epoch(cache):
    for row in range(COUNT, 0, -1):
        cache.put(row, picture(row))
    kept = {row: content for row in range(COUNT + 1) if (content := cache.get(row)) is not None}
    assert all(content == picture(row) for row, content in kept.items())
    return len(kept)


@pytest.mark.parametrize(
    ("others", "limit", "kept"), [(0, TOTAL, 100), (700, TOTAL, 49), (850, TOTAL, 0), (0, 80 * SIZE, 19)]
)
def test_it_takes_half_of_the_spare_disk_and_a_quarter_of_the_pods_limit(
    disk, tmp_path, monkeypatch, caplog, others, limit, kept
):
    caplog.set_level("INFO")
    monkeypatch.setenv("MNIST_DISK_LIMIT", str(limit))
    disk.others = others
    assert kept_after_an_epoch(new_cache(tmp_path)) == disk.taken() == kept
    assert ("fetched in every epoch" in caplog.text) == (kept < COUNT)


def test_workers_on_one_node_do_not_each_take_that_half(disk, tmp_path):
    disk.others = 700
    caches = [new_cache(tmp_path) for _ in range(4)]
    assert sum(map(kept_after_an_epoch, caches)) == 50


def test_it_gives_way_when_something_else_fills_the_disk(disk, tmp_path):
    kept_after_an_epoch(cache := new_cache(tmp_path))
    disk.others = 750
    assert (cache.get(1), disk.taken()) == (None, 0)
    disk.others = 0
    assert kept_after_an_epoch(cache) == 0


def test_picture_of_another_size_than_listed_is_not_kept(disk, tmp_path):
    (cache := new_cache(tmp_path)).put(2, picture(2))
    cache.put(1, picture(1) + b"more")
    assert (cache.get(1), cache.get(2)) == (None, picture(2))


@pytest.mark.skipif(not os.access("/dev/shm", os.W_OK), reason="needs a folder in memory")
def test_nothing_is_kept_in_memory(disk):
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        assert kept_after_an_epoch(new_cache(Path(folder))) == 0
