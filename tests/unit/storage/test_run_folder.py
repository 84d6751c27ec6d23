"""What holds on every storage. tests/local/test_storage_s3.py runs these classes against S3 too."""

import hashlib
import io
from collections.abc import Callable

import pytest

from mnist_api.failure import TrainingError
from mnist_api.reasons import Reason
from mnist_store import (
    Folder,
    LogShipper,
    RunStore,
    StorageError,
    SupersededError,
    clear_folder,
    newest_checkpoint,
    read_history,
    read_log,
    read_manifest_text,
    read_model,
    read_result,
)
from mnist_store.parts import PartWriter, read_pieces
from mnist_store.starts import require_newest
from tests.unit.storage.samples import checkpoint_names, newest, result, row, save, stored_steps


def rewrite(folder: Folder, name: str, change: Callable[[bytes], bytes]) -> bytes:
    folder.write(name, changed := change(folder.read(name) or b""))
    return changed


def as_format_2(content: bytes) -> bytes:
    body = content[:8] + (2).to_bytes(4) + content[12:-32]
    return body + hashlib.sha256(body).digest()


class TestCheckpoints:
    def test_fresh_folder_holds_nothing(self, folder: Folder) -> None:
        assert (newest(folder), read_result(folder), read_model(folder)) == (None, None, None)
        assert read_history(folder) == []

    def test_last_good_ones_are_kept_over_all_starts(self, folder: Folder) -> None:
        save(RunStore.begin(folder, 0), 9, 10, 11, keep=3)
        RunStore.begin(folder, 1)
        store = RunStore.begin(folder, 2)
        save(store, 12, keep=3)
        assert stored_steps(folder) == [10, 11, 12]
        save(store, 13, 14, keep=3)
        assert {name.rpartition("/")[0] for name in folder.names("checkpoints")} == {store.start.subfolder}
        found = newest_checkpoint(folder)
        assert found
        assert (found.step, found.header, found.payload) == (14, {"of": 14}, b"weights")

    @pytest.mark.parametrize(
        "damage",
        [
            lambda _: b"",
            lambda content: content[:-5],
            lambda content: content.replace(b"weights", b"Weights"),
        ],
        ids=["empty", "truncated", "flipped"],
    )
    def test_damaged_one_is_skipped_and_takes_no_good_ones_place(
        self, folder: Folder, damage: Callable[[bytes], bytes], caplog: pytest.LogCaptureFixture
    ) -> None:
        save(RunStore.begin(folder, 0), 10, 20)
        rewrite(folder, name := checkpoint_names(folder)[-1], damage)
        assert newest(folder) == (10, b"weights")
        assert name in caplog.text
        store = RunStore.begin(folder, 1)
        save(store, 15)
        assert newest(folder) == (15, b"weights")
        assert 10 in stored_steps(folder)
        save(store, 16)
        assert stored_steps(folder) == [15, 16]

    def test_known_piece_is_not_sent_again_and_outlives_its_first_checkpoint(self, folder, monkeypatch):
        writer, sent, write = PartWriter(folder), [], folder.write
        monkeypatch.setattr(folder, "write", lambda name, piece: (sent.append(name[0]), write(name, piece)))
        frozen = bytes(range(256)) * 2048
        for stem in "abc":
            content = frozen + stem.encode()
            _, digests = writer.write(f"{stem}/step", "file", io.BytesIO(content), [len(frozen), 1])
            for name in folder.names("a") + (folder.names("b") if stem == "c" else []):
                folder.delete(name)
            assert stem == "a" or b"".join(read_pieces(folder, f"{stem}/step", "file", digests)) == content
        assert sent == list("aabbc")  # the second found the first one's gone

    def test_newer_format_is_refused_and_left_untouched(self, folder: Folder) -> None:
        save(RunStore.begin(folder, 0), 10, 20)
        content = rewrite(folder, name := checkpoint_names(folder)[-1], as_format_2)
        with pytest.raises(TrainingError, match="has format 2") as refusal:
            newest_checkpoint(folder)
        assert refusal.value.reason == Reason.CHECKPOINT_REFUSED
        save(RunStore.begin(folder, 1), 1, 2, 3, keep=1)
        assert folder.read(name) == content

    def test_reader_finds_the_one_that_replaced_a_pruned_file(
        self, folder: Folder, monkeypatch: pytest.MonkeyPatch
    ) -> None:
        store, read = RunStore.begin(folder, 0), folder.read
        save(store, 1, keep=1)

        def overtaken(name: str) -> bytes | None:
            if stored_steps(folder) == [1]:
                save(store, 2, keep=1)
            return read(name)

        monkeypatch.setattr(folder, "read", overtaken)
        assert newest(folder) == (2, b"weights")


class TestFence:
    @pytest.mark.parametrize("next_attempt", [3, 4, None], ids=["same Job again", "next attempt", "local"])
    def test_superseded_start_changes_nothing(self, folder: Folder, next_attempt: int | None) -> None:
        old = RunStore.begin(folder, 3)
        save(old, 10, 90, payload=b"old")
        new = RunStore.begin(folder, next_attempt)
        save(new, 20, payload=b"new")
        new.write_manifest("new")
        new.publish(b"new", result(0.9))
        names = folder.names("checkpoints")
        with pytest.raises(SupersededError):
            save(old, 99)
        with pytest.raises(SupersededError):
            old.prune(1)
        with pytest.raises(SupersededError):
            old.publish(b"old", result(0.1))
        old.write_manifest("old")
        assert folder.names("checkpoints") == names
        assert newest(folder) == (20, b"new")
        assert (read_model(folder), read_manifest_text(folder)) == (b"new", "new")
        assert read_result(folder) == result(0.9)

    def test_older_attempt_that_begins_late_is_refused(self, folder: Folder) -> None:
        new = RunStore.begin(folder, 10)
        with pytest.raises(SupersededError):
            RunStore.begin(folder, 9)
        save(new, 1)
        assert newest(folder) == (1, b"weights")

    @pytest.mark.parametrize("existing", [False, True])
    def test_start_frozen_after_its_last_check_cannot_overwrite(self, folder: Folder, existing: bool) -> None:
        old = RunStore.begin(folder, 0)
        if existing:
            folder.write("model.pt", b"earlier")

        def check_then_freeze() -> None:
            require_newest(folder, old.start)
            RunStore.begin(folder, 1).publish(b"new", result())

        with pytest.raises(StorageError):
            folder.write("model.pt", b"old", guard=check_then_freeze)
        assert read_model(folder) == b"new"


class TestWhatARunLeaves:
    def test_history_is_whole_and_redone_steps_appear_once(self, folder: Folder) -> None:
        old = RunStore.begin(folder, 0)
        old.append_history([row(1), row(2)])
        save(old, 2)
        assert read_history(folder) == [row(1), row(2)], "it is stored before the checkpoint"
        old.append_history([row(3), row(4), row(5)])
        new = RunStore.begin(folder, 1)
        new.append_history([row(3, 0.5), row(4, 0.5), row(4, 0.5, accuracy=0.9)])
        new.publish(b"model", result())
        assert old.close()
        assert read_history(folder) == [row(1), row(2), row(3, 0.5), row(4, 0.5, accuracy=0.9)]

    def test_each_workers_log_is_whole_across_restarts(self, folder: Folder) -> None:
        long = "é" * 200_000 + "\n"
        for attempt, worker, text in [(0, 1, long), (0, 10, "other\n"), (1, 1, "b\n"), (1, 1, "c\n")]:
            shipper = LogShipper(folder, attempt, worker)
            shipper.write(text)
            assert shipper.close(60)
        assert read_log(folder, 1) == long + "b\nc\n"

    def test_clearing_removes_only_our_files(self, folder: Folder) -> None:
        theirs = ["checkpoints/best.ckpt", "history/notes.txt", "logs/worker-0/a.log", "tensorboard/b"]
        for name in [*theirs, "notes.txt"]:
            folder.write(name, b"theirs")
        store, shipper = RunStore.begin(folder, None), LogShipper(folder, None, 0)
        store.write_manifest("spec: {}")
        store.append_history([row(1)])
        save(store, 1)
        store.publish(b"model", result())
        shipper.write("line\n")
        assert shipper.close(60)
        assert store.close()
        clear_folder(folder)
        assert [name for each in theirs for name in folder.names(each.partition("/")[0])] == theirs
        assert folder.read("notes.txt") == b"theirs"
        assert (read_result(folder), read_model(folder), read_manifest_text(folder)) == (None, None, None)
