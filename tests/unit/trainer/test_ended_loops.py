"""A run that resumes another keeps that one's ended loops, without needing its folder afterwards."""

import shutil

import pytest

from mnist_store import Checkpoint, RunStore, StorageError, newest_checkpoint, open_folder
from mnist_store.parts import FILES, read_pieces, write_parts
from mnist_supervisor.folder.ended_loops import EndedLoops
from mnist_supervisor.folder.part_reader import PartReader

NEXT_LOOP = {"loop": 1, "step": 9, "ended": False, "ranks": 1, FILES: {}}


@pytest.fixture
def resumed(tmp_path):
    """The store of a new run, and its ended loops, which it has from step 5 of the run in old/."""
    (staged := tmp_path / "staged").mkdir()
    (staged / "loop-0.rank-0").write_bytes(b"weights")
    old, new = (RunStore.begin(open_folder(str(tmp_path / name)), 0) for name in ("old", "new"))
    files = write_parts(old.folder, old.start, 5, staged)
    old.save(Checkpoint(5, {"loop": 0, "step": 5, "ended": True, "ranks": 1, FILES: files}, b""))
    old.close()
    reader = PartReader(old.folder, newest_checkpoint(old.folder), scratch=None, ranks=1)
    yield new, EndedLoops(new.folder, new.start, reader)
    new.close()


def test_ended_loop_is_copied_with_the_first_checkpoint(resumed, tmp_path):
    store, loops = resumed
    header, payload = loops.add_to(NEXT_LOOP)
    store.save(Checkpoint(9, header, payload()))
    shutil.rmtree(tmp_path / "old")
    assert list(read_pieces(store.folder, newest_checkpoint(store.folder), "loop-0.rank-0")) == [b"weights"]


def test_save_fails_and_names_the_other_folder_if_that_is_gone(resumed, tmp_path):
    _, payload = resumed[1].add_to(NEXT_LOOP)
    shutil.rmtree(tmp_path / "old")
    with pytest.raises(StorageError, match=r"/old/checkpoints/.*restore it"):
        payload()
