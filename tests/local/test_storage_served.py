"""A claim behind its real server: the same files and the same fence as on a mounted one."""

import io
import os
import shutil
import signal
import threading
import time

import pytest

from mnist_api.names import SERVER_TOKEN_VARIABLE
from mnist_api.pod import STORAGE_MOUNT
from mnist_client.fetch.archive import unpack
from mnist_store import RunStore, StorageError, SupersededError, open_folder, read_result
from mnist_store.folder import ServerAwayError, retry
from mnist_store.packing import export
from mnist_store.starts import require_newest
from mnist_store.wire import Wire
from mnist_store.work import read_work
from mnist_supervisor.folder.work_undo import whole_work
from mnist_trainer.data.load import find_location
from mnist_trainer.data.trees import BucketTree
from tests.claim_server import FOLDER, ClaimServer
from tests.local.processes import script, toy, until
from tests.local.test_scripts import HAS_TREE, TREE, WRITES, Obedient
from tests.local.test_storage_s3 import commit, work_in
from tests.unit.storage.samples import newest, result, row, save
from tests.unit.storage.test_run_folder import TestCheckpoints, TestFence

IN_WORK = "import os; from pathlib import Path; os.chdir(os.environ['MNIST_OUTPUT_DIR'])\n"
__all__ = ["TestCheckpoints", "TestFence"]  # collected here with this `folder`


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    server = ClaimServer(tmp_path_factory.mktemp("claim"))
    yield server
    server.stop()


@pytest.fixture
def folder(server, monkeypatch):
    server.start()
    shutil.rmtree(server.root / "team", ignore_errors=True)
    for name, value in server.environment().items():
        monkeypatch.setenv(name, value)
    return open_folder(f"{STORAGE_MOUNT}/{FOLDER}")


@pytest.fixture
def mounted(server, folder):
    return open_folder(str(server.root / FOLDER))


def unfinished(mounted):
    return list(mounted.path.rglob("*.partial"))


def test_claim_holds_the_files_that_a_mounted_one_would(folder, mounted, tmp_path):
    def files_of(written, found):
        store = RunStore.begin(written, 0)
        store.write_manifest("spec: {}")
        store.append_history([row(1), row(2)])
        save(store, 1, payload=bytes(range(256)) * 9000)
        store.publish(b"model", result())
        assert store.close()
        names = (name for name in found.names("") if not name.startswith("tensorboard"))  # which has the time
        return {name.replace(store.start.name, ""): len(found.read(name)) for name in names}

    direct = open_folder(str(tmp_path))
    assert files_of(folder, mounted) == files_of(direct, direct)
    assert newest(mounted) == newest(direct)


def test_start_that_freezes_after_its_check_cannot_overwrite_its_successor(folder):
    start = RunStore.begin(folder, 0).start

    def frozen():
        require_newest(folder, start)
        RunStore.begin(folder, 1).publish(b"new", result())

    with pytest.raises(StorageError):
        folder.write("model.pt", b"old", guard=frozen)
    assert folder.read("model.pt") == b"new"


def test_write_that_is_cut_off_or_refused_leaves_the_old_file(folder, mounted):
    def halves():
        yield b"half"
        until(lambda: unfinished(mounted), "the file aside")
        raise KeyError

    folder.write("file", b"old")
    for failing in ({"pieces": halves()}, {"pieces": [b"new"], "guard": lambda: {}["refused"]}):
        with pytest.raises(KeyError):
            folder.write_pieces("file", **failing)
        until(lambda: not unfinished(mounted), "the removal of the half")
        assert folder.read("file") == b"old"


def test_fault_of_the_disk_is_told_with_its_fix_and_a_download_may_be_left(folder):
    folder.write("file", large := os.urandom(8 << 20))
    with pytest.raises(StorageError, match="choose a path that is a folder") as caught:
        folder.write("file/below", large)
    assert caught.value.lasting
    with folder.stream("file") as (size, content):
        assert (size, content.read(3)) == (len(large), large[:3])
    assert (folder.read_range("file", 5, 9), folder.read("file")) == (large[5:9], large)


def test_only_who_has_the_runs_token_is_served(folder, server, monkeypatch):
    folder.write("model.pt", b"secret")
    for token in ("", "another run's"):
        monkeypatch.setenv(SERVER_TOKEN_VARIABLE, token)
        with pytest.raises(StorageError, match="refuses this token"):
            retry(lambda: open_folder(folder.location).read("model.pt"))
    with server.connect() as connection:
        (wire := Wire(connection)).hear()
        wire.say(verb="read", folder=FOLDER, name="model.pt", arguments={"start": 0, "stop": None})
        assert "error" in wire.hear()
        assert connection.recv(1) == b""


def test_run_reads_the_whole_claim_and_changes_only_its_own_folder(folder, mounted, server):
    open_folder(str(server.root / "team/other")).write("data/a.csv", b"1,2")
    other = open_folder(f"{STORAGE_MOUNT}/team/other")
    tree = BucketTree(find_location("team/other/data", [STORAGE_MOUNT]))
    assert (tree.sizes(), tree.open("a.csv", 3).read()) == ({"a.csv": 3}, b"1,2")
    folder.write("file", b"")
    (mounted.path / "link").symlink_to("../other")
    for call, words in (
        (lambda: other.delete("data/a.csv"), "only its own folder"),
        (lambda: other.write("data/a.csv", b""), "only its own folder"),
        (lambda: folder.write("../other/data/a.csv", b""), "leads out"),
        (lambda: folder.write("link/data/a.csv", b""), "behind a link"),
        (lambda: folder.read(str(server.root / "team/other/data/a.csv")), "leads out"),
    ):
        with pytest.raises(StorageError, match=words):
            call()
    assert other.read("data/a.csv") == b"1,2"


def test_save_fails_at_once_while_the_server_is_away_and_the_result_waits_for_it(folder, server, monkeypatch):
    save(store := RunStore.begin(folder, 0), 1)
    server.stop()
    with pytest.raises(ServerAwayError):
        save(store, 2)
    began, clock = time.monotonic(), time.monotonic
    monkeypatch.setattr("mnist_store.folder.time", hurried := type(time)("time"))
    hurried.sleep, hurried.monotonic = time.sleep, lambda: began + 40 * (clock() - began)
    threading.Timer(1, server.start).start()  # to `retry`, after 40 s
    store.publish(b"model", result())
    assert (folder.read("model.pt"), newest(folder)[0]) == (b"model", 1)


def test_server_that_is_asked_to_stop_serves_until_the_workers_have_left(tmp_path, trainers):
    (root := tmp_path / "claim").mkdir()
    server = ClaimServer(root)
    try:
        code = "import time; open('note', 'w').write('kept'); print('noted', flush=True); time.sleep(999)"
        [worker] = trainers.pods(script("-c", IN_WORK + code), root=STORAGE_MOUNT, **server.environment())
        worker.says("noted")
        server.process.terminate()
        assert "Stopping" in server.process.stderr.readline()
        worker.process.terminate()
        worker.ends("Interrupted", 143)
        assert server.process.wait(30) == 143
    finally:
        server.stop()
    assert work_in(open_folder(str(root / FOLDER))) == {"note": b"kept"}


def test_work_outlasts_a_stop_and_ends_as_a_plain_folder(trainers, folder, mounted, tmp_path):
    storage = STORAGE_MOUNT, folder
    run = Obedient(trainers, storage)
    run.run(1, TREE + "Path('passing').write_text('1')")
    run.workers[1].process.terminate()
    for worker in run.workers:
        worker.ends("Interrupted", 143)
    export(str(mounted.path.parent), mounted.path.name, tar := io.BytesIO(), everything=True)
    (copy := tmp_path / "copy").mkdir()
    unpack(io.BytesIO(tar.getvalue()), copy)
    assert ((copy / "work/latest").readlink().name, (copy / "work/run/large").stat().st_mtime_ns) == (
        "run",
        7,
    )

    check = IN_WORK + HAS_TREE
    spec = script("-c", check + "os.remove('passing')", workers=2)
    for worker in trainers.pods(spec, root=STORAGE_MOUNT, attempt=1):
        worker.completes()
    assert sorted(each.name for each in (mounted.path / "work").iterdir()) == ["absolute", "latest", "run"]
    assert not (mounted.path / ".work").exists()
    trainers.local(script("-c", check), "--resume-from", mounted.path, "--output", "next").completes()


def test_script_that_began_on_the_mounted_claim_goes_on_without_its_cut_off_saves(trainers, folder, server):
    work = server.root / FOLDER / "work"
    prepare = IN_WORK + TREE
    prepare += "Path('snapshot0').write_text('whole')\n"
    [first] = trainers.pods(script("-c", prepare + "exit(1)"), root=str(server.root))
    first.ends("Exception", 1)
    moved = IN_WORK + WRITES
    [second] = trainers.pods(script("-c", moved), root=str(server.root), attempt=1)
    second.says("writing 0")
    second.signal_all(signal.SIGKILL)
    second.exit_code()
    assert (work / "snapshot0").read_text() == "half"

    earlier = work.parent.rename(server.root / "team/earlier")  # as another run's, which is only read
    assert b"".join(whole_work(open_folder(f"{STORAGE_MOUNT}/team/earlier")).content("snapshot0")) == b"whole"
    assert (earlier.rename(work.parent) / "work/snapshot0").read_text() == "half"
    check = f"{IN_WORK}{HAS_TREE}assert open('snapshot0').read() == 'whole'"
    for worker in trainers.pods(script("-c", check, workers=2), root=STORAGE_MOUNT, attempt=2):
        worker.completes()


def test_superseded_start_does_not_remove_the_generations(folder, mounted, tmp_path):
    writer = commit(folder, RunStore.begin(folder, 0).start, {"a": b"1"}, tmp_path)
    RunStore.begin(folder, 1)
    with pytest.raises(SupersededError):
        writer.finish()
    assert (bool(read_work(folder).generation), work_in(mounted)) == (True, {"a": b"1"})


@pytest.mark.preloaded
def test_recipe_outwaits_its_stall_timeout_for_a_claim_that_moves_at_its_start_and_its_end(
    trainers, folder, server
):
    def away_for_long(workers):
        time.sleep(7)
        assert [worker.process.poll() for worker in workers] == [None, None], workers[0].log
        server.start()

    server.stop()
    spec = toy(30, workers=2, recovery={"stallTimeoutSeconds": 5}, checkpoint={"everySteps": 2})
    workers = trainers.pods(spec, root=STORAGE_MOUNT, PACE=0.05)
    workers[0].wait(lambda: workers[0].get("/readyz")[0] == 200, "the meeting")
    away_for_long(workers)
    workers[0].reaches(lambda beat: beat.checkpoint and beat.checkpoint.step, "a checkpoint")
    server.stop()
    workers[0].passes_step(30)
    away_for_long(workers)
    assert workers[0].completes().steps == read_result(folder).steps == 30
