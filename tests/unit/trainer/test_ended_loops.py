"""A run that resumes another keeps that one's ended loops, without needing its folder afterwards."""

import io
import shutil
from types import SimpleNamespace

import pytest

from mnist_store import Checkpoint, RunStore, StorageError, newest_checkpoint, open_folder
from mnist_store.parts import FILES, PartWriter, read_pieces
from mnist_supervisor.folder.ended_loops import EndedLoops
from mnist_supervisor.folder.opening import ResumePoint
from mnist_supervisor.folder.part_reader import PartReader

FILE = "loop-0.rank-0"
NEXT_LOOP = {"loop": 1, "step": 9, "ended": False, "ranks": 1, FILES: {}}


@pytest.fixture
def resumed(tmp_path):
    """The store of a new run, and its ended loops, which it has from step 5 of the run in old/."""
    old, new = (RunStore.begin(open_folder(str(tmp_path / name)), 0) for name in ("old", "new"))
    files = {FILE: PartWriter(old.folder).write(old.start.stem(5), FILE, io.BytesIO(b"weights"))}
    old.save(Checkpoint(5, {"loop": 0, "step": 5, "ended": True, "ranks": 1, FILES: files}, b""))
    old.close()
    snapshots = SimpleNamespace(config=SimpleNamespace(ranks=[0]))
    reader = PartReader(old.folder, ResumePoint(newest_checkpoint(old.folder)), snapshots, scratch=None)
    yield new, EndedLoops(new.folder, new.start, reader)
    new.close()


def test_each_checkpoint_has_the_ended_loop_beside_it(resumed, tmp_path):
    store, loops = resumed
    assert loops.describe(NEXT_LOOP) is None
    for step in (9, 10):
        header, bring = loops.add_to(NEXT_LOOP | {"step": step})
        bring()
        store.save(Checkpoint(step, header, b""))
        shutil.rmtree(tmp_path / "old", ignore_errors=True)
    for earlier in (tmp_path / "new").rglob("step-*09.*"):
        earlier.unlink()
    saved = newest_checkpoint(store.folder)
    assert list(read_pieces(store.folder, saved.stem, FILE, saved.header[FILES][FILE][1])) == [b"weights"]
    assert loops.describe(NEXT_LOOP)["elsewhere"].keys() == {saved.stem}


def test_save_fails_and_names_the_other_folder_if_that_is_gone(resumed, tmp_path):
    _, payload = resumed[1].add_to(NEXT_LOOP)
    shutil.rmtree(tmp_path / "old")
    with pytest.raises(StorageError, match=r"/old/checkpoints/.*restore it"):
        payload()
