"""Full volumes, slow volumes and wrong locations."""

import errno
import io
import os
import pickle
import threading
from collections.abc import Callable
from pathlib import Path

import pytest

from mnist_api.failure import TrainingError
from mnist_api.reasons import Reason
from mnist_api.worker import Heartbeat
from mnist_store import (
    BackgroundSaver,
    Checkpoint,
    Folder,
    RunStore,
    StorageError,
    SupersededError,
    clear_folder,
    newest_checkpoint,
    open_folder,
    read_history,
    read_manifest_text,
    read_model,
    read_result,
    resolve,
)
from mnist_store.container import DamagedError, pack, unpack
from mnist_store.parts import FILES, PartWriter, read_pieces
from tests.unit.storage.samples import newest, result, row, save, stored_steps


def no_space(_: int) -> None:
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def test_every_flipped_byte_and_every_cut_is_damage() -> None:
    content = pack(Checkpoint(7, {"a": 1}, b"payload"))
    for at in range(len(content)):
        for damaged in (content[:at], content[:at] + bytes([content[at] ^ 2]) + content[at + 1 :]):
            with pytest.raises(DamagedError):
                unpack(damaged)


def test_full_volume_shows_until_a_save_succeeds(folder: Folder, monkeypatch: pytest.MonkeyPatch) -> None:
    store = RunStore.begin(folder, 0)
    saver = BackgroundSaver(store, keep=1)
    saver.submit(1, {}, lambda: b"one")
    assert saver.flush(60)
    files = set(Path(folder.location).rglob("*"))
    with monkeypatch.context() as full:
        full.setattr(os, "fsync", no_space)
        saver.submit(2, {}, lambda: b"two")
        assert not saver.flush(60)
        store.write_manifest("kept for later")
    assert "No space left on device): free some space" in (saver.state.error or "")
    assert (saver.state.step, saver.state.failures, newest(folder)) == (1, 1, (1, b"one"))
    assert set(Path(folder.location).rglob("*")) == files
    saver.submit(3, {}, lambda: b"three")
    assert saver.flush(60)
    assert (saver.state.step, saver.state.error, saver.state.failures) == (3, None, 1)
    assert read_manifest_text(folder) == "kept for later"
    assert set(Heartbeat(stage="Training", checkpoint=saver.state).to_json()["checkpoint"]) == {
        "step",
        "time",
    }


def test_no_checkpoint_is_stored_without_its_history(folder: Folder) -> None:
    store = RunStore.begin(folder, 0)
    (obstacle := Path(folder.location, "history")).touch()
    store.append_history([row(1)])
    with pytest.raises(StorageError):
        save(store, 1)
    assert newest(folder) is None
    obstacle.unlink()
    save(store, 1)
    assert read_history(folder) == [row(1)]


def test_submit_never_waits_and_the_newest_overtakes(folder: Folder) -> None:
    saver = BackgroundSaver(RunStore.begin(folder, 0), keep=5)
    entered, release = threading.Event(), threading.Event()

    def slow() -> bytes:
        entered.set()
        release.wait()
        return b"slow"

    saver.submit(1, {}, slow)
    assert entered.wait(60)
    for step in (2, 3):
        saver.submit(step, {}, lambda: b"quick")
    assert not saver.flush(0)
    release.set()
    assert saver.flush(60)
    assert stored_steps(folder) == [1, 3]
    assert saver.state.duration_seconds


def test_saver_reports_a_failing_payload_and_a_successor(folder: Folder) -> None:
    saver = BackgroundSaver(RunStore.begin(folder, 0), keep=1)
    saver.submit(1, {}, lambda: bytes(-1))
    assert not saver.flush(60)
    assert "ValueError" in (saver.state.error or "")
    RunStore.begin(folder, 1)
    saver.submit(2, {}, lambda: b"late")
    assert not saver.flush(60)
    assert saver.state.superseded


def test_publish_tries_again_and_writes_the_result_last(
    folder: Folder, monkeypatch: pytest.MonkeyPatch
) -> None:
    store, write, tried = RunStore.begin(folder, 0), folder.write, []

    def fails_once(name: str, content: bytes, *, guard: Callable[[], None] | None = None) -> None:
        tried.append(name)
        if tried.count(name) == 1:
            raise StorageError("away")
        write(name, content, guard=guard)

    monkeypatch.setattr(folder, "write", fails_once)
    store.publish(b"model", result())
    assert tried == [name for name in (".run-files.json", "model.pt", "result.json") for _ in range(2)]
    assert (read_model(folder), read_result(folder)) == (b"model", result())


def test_model_that_cannot_be_stored_leaves_no_result(
    folder: Folder, monkeypatch: pytest.MonkeyPatch
) -> None:
    store = RunStore.begin(folder, 0, patience=0.15)
    monkeypatch.setattr(os, "fsync", no_space)
    with pytest.raises(TrainingError) as failure:
        store.publish(b"model", result())
    assert failure.value.reason == Reason.STORAGE_FAILED
    assert (read_model(folder), read_result(folder)) == (None, None)


def test_unreadable_folder_is_not_an_empty_one(tmp_path: Path) -> None:
    (tmp_path / "file").touch()
    for read in (newest_checkpoint, read_result, read_history):
        with pytest.raises(StorageError, match="choose a path that is a folder"):
            read(open_folder(str(tmp_path / "file")))


@pytest.mark.parametrize("content", [b"{", b"[]", b'{"formatVersion": 1}', b'{"formatVersion": 2}', b"\xff"])
def test_foreign_result_is_refused(folder: Folder, content: bytes) -> None:
    folder.write("result.json", content)
    with pytest.raises(TrainingError, match=r"result\.json"):
        read_result(folder)


def test_two_local_runs_cannot_share_a_folder(folder: Folder) -> None:
    first = RunStore.begin(folder, None)
    for intrude in (lambda: RunStore.begin(folder, None), lambda: clear_folder(folder)):
        with pytest.raises(TrainingError, match="another run is using"):
            intrude()
    save(first, 1)
    first.close()
    save(RunStore.begin(folder, None), 2)
    assert stored_steps(folder) == [1, 2]


@pytest.mark.parametrize(
    ("root", "given", "location"),
    [
        ("/mnt/", "ns/run-1", "/mnt/ns/run-1"),
        ("s3://bucket", "./ns//a b?#/", "s3://bucket/ns/a b?#"),
        ("/mnt", "s3://other/run", "s3://other/run"),
        ("s3://bucket", "/data/run", "/data/run"),
    ],
)
def test_locations_resolve(root: str, given: str, location: str) -> None:
    assert open_folder(resolve(root, given)).location == location


@pytest.mark.parametrize("given", ["ns/../../etc", "gs://bucket/run", "s3://", "s3:///run"])
def test_bad_locations_are_refused(given: str) -> None:
    with pytest.raises(TrainingError) as refusal:
        open_folder(resolve("/mnt", given))
    assert refusal.value.reason == Reason.INVALID_CONFIG


@pytest.mark.parametrize(
    "error", [TrainingError(Reason.INVALID_DATA, "a\nb"), StorageError("a b"), SupersededError("a b")]
)
def test_errors_are_one_line_and_cross_processes(error: TrainingError) -> None:
    copy = pickle.loads(pickle.dumps(error))
    assert (type(copy), copy.reason, str(copy)) == (type(error), error.reason, "a b")


def test_checkpoint_with_a_damaged_part_is_skipped_and_pruned_with_its_parts(tmp_path: Path) -> None:
    folder = open_folder(str(tmp_path / "run"))
    store = RunStore.begin(folder, 0)
    for step in (1, 2, 3):
        content = io.BytesIO(f"of step {step}".encode())
        files = {"shard": PartWriter(folder).write(store.start.stem(step), "shard", content)}
        if step < 3:  # the last never gets as far as its checkpoint file
            store.save(Checkpoint(step, {FILES: files}, b""))
    next(tmp_path.rglob("step-0000000002.part-*")).write_text("flipped")
    found = newest_checkpoint(folder)
    assert list(read_pieces(folder, found.stem, "shard", found.header[FILES]["shard"][1])) == [b"of step 1"]
    later = RunStore.begin(folder, 1)
    later.save(Checkpoint(4, {}, b""))
    for keep, steps in ((2, {1, 2, 4}), (1, {4})):  # the damaged one does not count as kept
        later.prune(keep)
        assert {int(path.stem.removeprefix("step-")) for path in tmp_path.rglob("step-*")} == steps
    PartWriter(folder).write(later.start.stem(5), "shard", io.BytesIO(b"unlisted"))
    clear_folder(folder)
    assert folder.names("checkpoints") == []
