"""Storage against a real S3 server. A proxy before it plays the quirks of other servers."""

import io
import secrets
import threading
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from mnist_api.reasons import Reason
from mnist_api.recipe import Data
from mnist_client.fetch.archive import unpack
from mnist_client.submit.dataset import Dataset
from mnist_store import (
    BackgroundSaver,
    Folder,
    LogShipper,
    RunStore,
    StorageError,
    SupersededError,
    clear_folder,
    generations,
    newest_checkpoint,
    open_folder,
    read_history,
    read_log,
    read_manifest_text,
    read_model,
    read_result,
    s3,
)
from mnist_store.own_files import remove_run
from mnist_store.packing import export
from mnist_store.starts import require_newest
from mnist_store.work import StoredWork, read_work
from mnist_store.work_files import Entry
from mnist_supervisor.folder.work_copy import WorkCopy
from mnist_supervisor.folder.work_undo import journal_of
from mnist_trainer.data import trees
from mnist_trainer.data.dataset import Limit, Needs
from mnist_trainer.data.load import load_data
from tests import s3_proxy as servers
from tests.local.processes import TRAIN, Trainers
from tests.own_data import write_photos
from tests.s3_server import S3Server
from tests.unit.data.test_streaming import FRAME, batches, images_of
from tests.unit.data.test_streaming import stream as streamed
from tests.unit.storage.samples import newest, result, row, save
from tests.unit.storage.test_run_folder import TestCheckpoints, TestFence, TestWhatARunLeaves
from tests.uploads import stored_files, upload

__all__ = ["TestCheckpoints", "TestFence", "TestWhatARunLeaves"]  # collected here with this `folder`


@pytest.fixture(scope="module")
def server(tmp_path_factory: pytest.TempPathFactory) -> Iterator[S3Server]:
    server = S3Server("127.0.0.1", tmp_path_factory.mktemp("s3"))
    yield server
    server.stop()


@pytest.fixture
def folder(server: S3Server, monkeypatch: pytest.MonkeyPatch) -> Folder:
    server.start()
    for name, value in server.environment().items():
        monkeypatch.setenv(name, value)
    return open_folder(f"s3://{server.bucket}/a b+é/{secrets.token_hex(4)}")


@pytest.fixture
def proxy(folder, server, monkeypatch):
    """Stands between `folder` and the server."""
    with servers.s3_proxy(server) as proxy:
        monkeypatch.setenv("AWS_ENDPOINT_URL_S3", proxy.endpoint)
        yield proxy


@pytest.fixture
def large(monkeypatch):
    """Content for two parts, with the limits lowered to the smallest part that S3 allows."""
    monkeypatch.setattr(s3, "_LARGEST_WHOLE", 5 * 2**20)
    monkeypatch.setattr(s3, "_PART_BYTES", 5 * 2**20)
    return secrets.token_bytes(5 * 2**20 + 1)


def key(folder, name):
    return f"{folder.location.split('/', 3)[3]}/{name}"


def unfinished(server, folder):
    listed = server.client().list_multipart_uploads(Bucket=server.bucket, Prefix=key(folder, ""))
    return sorted(upload["Key"].removeprefix(key(folder, "")) for upload in listed.get("Uploads", []))


def overtaken_once(folder, start):
    """A guard that freezes after its first check, while a successor finishes the run."""
    successors = [1]

    def guard():
        require_newest(folder, start)
        if successors:
            RunStore.begin(folder, successors.pop()).publish(b"new", result())

    return guard


def without_multipart_rights(request, forward):
    listing = request.method == "GET" and "?uploads" in request.path
    if listing or (request.method == "DELETE" and "uploadId" in request.path):
        return servers.refusal(403, "AccessDenied")
    return forward(request)


def test_run_does_not_see_one_whose_name_extends_its_own(folder: Folder) -> None:
    save(RunStore.begin(open_folder(f"{folder.location}0"), 0), 1)
    assert newest(folder) is None


def test_missing_bucket_is_not_an_empty_one(folder: Folder) -> None:
    for read in (newest_checkpoint, read_result):
        with pytest.raises(StorageError, match="create the bucket"):
            read(open_folder("s3://missing/run"))


def test_wrong_key_fails_without_waiting(folder: Folder, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
    with pytest.raises(StorageError, match="AWS_SECRET_ACCESS_KEY"):
        RunStore.begin(folder, 0, patience=86_400)


def test_unknown_profile_fails_without_waiting(folder, monkeypatch):
    monkeypatch.setenv("AWS_PROFILE", "no-such-profile")
    with pytest.raises(StorageError, match=r"no-such-profile.*mend the S3 settings") as failure:
        folder.read("model.pt")
    assert failure.value.lasting


@pytest.mark.parametrize(
    ("status", "code", "fix"),
    [(400, "AuthorizationHeaderMalformed", "region"), (403, "RequestTimeTooSkewed", "clock")],
)
def test_refusal_that_waiting_cannot_mend_names_its_fix(folder, proxy, status, code, fix):
    proxy.quirk = lambda *_: servers.refusal(status, code)
    with pytest.raises(StorageError, match=fix) as failure:
        folder.read("model.pt")
    assert failure.value.lasting


@pytest.mark.parametrize(
    "quirk", [servers.old_ceph, servers.google, servers.refuses_conditions, without_multipart_rights]
)
def test_other_servers_store_a_restarted_run_and_clear_it(folder, proxy, quirk):
    proxy.quirk = quirk
    for attempt in range(2):
        store = RunStore.begin(folder, attempt, patience=0)
        store.write_manifest(f"attempt {attempt}")
        save(store, attempt + 1)
        store.publish(b"model %d" % attempt, result())
    assert (read_manifest_text(folder), read_model(folder)) == ("attempt 1", b"model 1")
    assert newest(folder) == (2, b"weights")
    assert sum(request.body == b"model 1" for request in proxy.requests) == 1, "a quirk is learnt once"
    clear_folder(folder)
    assert (newest(folder), read_model(folder), read_result(folder)) == (None, None, None)


def test_deleting_in_a_missing_bucket_is_an_error(folder, proxy):
    proxy.quirk = lambda *_: servers.refusal(404, "NoSuchBucket")
    with pytest.raises(StorageError, match="create the bucket"):
        folder.delete("model.pt")


@pytest.mark.parametrize("learnt", [False, True])
@pytest.mark.parametrize("quirk", [servers.old_ceph, servers.ignores_bare_etags])
def test_frozen_start_cannot_overwrite_however_etags_are_spelled(folder, proxy, quirk, learnt):
    proxy.quirk = quirk
    old = RunStore.begin(folder, 0)
    folder.write("model.pt", b"earliest")
    if learnt:
        folder.write("model.pt", b"earlier", guard=lambda: None)
    with pytest.raises(SupersededError):
        folder.write("model.pt", b"old", guard=overtaken_once(folder, old.start))
    assert read_model(folder) == b"new"


def test_server_that_refuses_every_condition_is_not_written_to_without_one(folder, proxy):
    folder.write("model.pt", b"earlier")
    proxy.quirk = lambda request, forward: (
        servers.refusal(412, "PreconditionFailed") if request.headers else forward(request)
    )
    with pytest.raises(StorageError, match="PreconditionFailed"):
        folder.write("model.pt", b"later", guard=lambda: None)
    assert read_model(folder) == b"earlier"


@pytest.mark.parametrize("answer", [None, servers.refusal(409, "ConditionalRequestConflict")])
def test_save_survives_a_lost_answer_or_a_conflict(folder, proxy, answer):
    store, answers = RunStore.begin(folder, 0), [answer]

    def quirk(request, forward):
        real = forward(request)
        return answers.pop() if answers and request.path.endswith(".ckpt") and request.body else real

    proxy.quirk = quirk
    save(store, 1)
    assert (answers, newest(folder)) == ([], (1, b"weights"))


@pytest.mark.parametrize("quirk", [servers.faithful, servers.refuses_conditions])
def test_large_file_goes_in_parts_and_appears_at_once(folder, proxy, server, large, quirk):
    proxy.quirk, seen = quirk, set()
    folder.write("model.pt", b"earlier")
    folder.write("model.pt", large, guard=lambda: seen.add(read_model(folder)))
    parts = [request for request in proxy.requests if "partNumber" in request.path]
    assert sorted(len(request.body) for request in parts) == [1, 5 * 2**20]
    assert (seen, read_model(folder) == large, unfinished(server, folder)) == ({b"earlier"}, True, [])


@pytest.mark.parametrize("existing", [False, True])
@pytest.mark.parametrize("quirk", [servers.old_ceph, without_multipart_rights])
def test_frozen_start_cannot_join_its_parts(folder, proxy, large, quirk, existing):
    """On the first server only the successor's abort stops it, and on the second only the condition."""
    proxy.quirk = quirk
    old = RunStore.begin(folder, 0)
    if existing:
        folder.write("model.pt", b"earlier")
    with pytest.raises(StorageError):
        folder.write("model.pt", large, guard=overtaken_once(folder, old.start))
    assert read_model(folder) == b"new"


def test_failed_upload_leaves_no_parts(folder, proxy, server, large):
    folder.write("model.pt", b"earlier")
    proxy.quirk = lambda request, forward: (
        servers.refusal(403, "QuotaExceeded") if "partNumber=2" in request.path else forward(request)
    )
    with pytest.raises(StorageError, match="free space"):
        folder.write("model.pt", large)
    assert (read_model(folder), unfinished(server, folder)) == (b"earlier", [])


def is_part(request):
    return "partNumber" in request.path or "Range" in request.headers


def test_parts_are_sent_and_read_at_the_same_time(folder, proxy, large):
    both = threading.Barrier(2, timeout=10)

    def quirk(request, forward):
        if is_part(request):
            both.wait()
        return forward(request)

    proxy.quirk = quirk
    folder.write("model.pt", large)
    assert folder.read("model.pt") == large
    assert sum(map(is_part, proxy.requests)) == 4
    assert sum(request.method == "GET" for request in proxy.requests) == 3, "it is not read again whole"


def test_threads_share_one_bound_on_the_parts_under_way(folder, proxy, large, monkeypatch):
    monkeypatch.setattr(s3, "_TRANSFERS", 3)
    under_way, counts = [], []

    def quirk(request, forward):
        if not is_part(request):
            return forward(request)
        under_way.append(request)
        counts.append(len(under_way))
        try:
            return forward(request)
        finally:
            under_way.pop()

    def comes_back(name):
        folder.write(name, content := name.encode() + large, guard=lambda: None)
        return folder.read(name) == content

    proxy.quirk = quirk
    with ThreadPoolExecutor(6) as pool:
        assert all(pool.map(comes_back, "abcdef"))
    assert (len(counts), max(counts) <= 3) == (24, True)


def test_pieces_are_taken_no_faster_than_they_are_sent(folder, proxy, large, monkeypatch):
    monkeypatch.setattr(s3, "_TRANSFERS", 2)
    sent, held = [], []

    def quirk(request, forward):
        answer = forward(request)
        sent.extend([request] if is_part(request) else [])
        return answer

    def pieces():
        for number in range(5):
            held.append(number + 1 - len(sent))
            yield bytes([number]) + large

    proxy.quirk = quirk
    folder.write_pieces("model.pt", pieces())
    assert max(held) <= 2
    assert folder.read("model.pt") == b"".join(bytes([number]) + large for number in range(5))


@pytest.fixture
def short_pauses(monkeypatch):
    """boto3 pauses for up to a second before its own second try."""
    monkeypatch.setattr("botocore.retries.standard.ExponentialBackoff.delay_amount", lambda *_: 0)


def test_only_the_request_that_is_slowed_down_is_repeated(folder, proxy, large, short_pauses):
    tries = Counter()

    def quirk(request, forward):
        tries[which := (request.method, request.path, request.headers.get("Range"))] += 1
        is_spared = "partNumber=1" in request.path
        return forward(request) if is_spared or tries[which] > 2 else servers.refusal(503, "SlowDown")

    proxy.quirk = quirk
    folder.write("model.pt", large, guard=lambda: None)
    folder.write("small", b"small")
    assert (folder.read("model.pt") == large, folder.read("small")) == (True, b"small")
    assert folder.copy("small", "copy")
    folder.delete("small")
    assert sorted(count for (_, path, _), count in tries.items() if "partNumber" in path) == [1, 3]


def test_server_that_stays_slow_is_named_and_a_superseded_start_stops_trying(
    folder, proxy, short_pauses, monkeypatch
):
    old = RunStore.begin(folder, 0)
    proxy.quirk = lambda request, forward: (
        servers.refusal(503, "SlowDown") if request.body == b"old" else forward(request)
    )
    with pytest.raises(SupersededError):
        folder.write("model.pt", b"old", guard=overtaken_once(folder, old.start))
    monkeypatch.setattr(s3, "_THROTTLED_SECONDS", 0.1)
    with pytest.raises(StorageError, match=r"SlowDown.*limits the rate") as failure:
        folder.write("other", b"old")
    assert not failure.value.lasting


@pytest.mark.parametrize("change", ["replaced", "shortened", "deleted"])
def test_file_that_changes_between_its_parts_is_read_as_one_version(folder, proxy, server, large, change):
    folder.write("model.pt", large)
    newer = {"replaced": large[::-1], "shortened": b"short", "deleted": None}[change]
    address, first_is_read = {"Bucket": server.bucket, "Key": key(folder, "model.pt")}, threading.Event()

    def quirk(request, forward):
        if not is_part(request):
            return forward(request)
        if request.headers["Range"].startswith("bytes=0-"):
            answer = forward(request)
            first_is_read.set()
            return answer
        first_is_read.wait(10)
        client = server.client()
        client.put_object(**address, Body=newer) if newer else client.delete_object(**address)
        return forward(request)

    proxy.quirk = quirk
    assert folder.read("model.pt") == newer


def test_data_is_copied_from_the_bucket_in_parts(folder, monkeypatch, tmp_path):
    monkeypatch.setattr(trees, "_REQUEST_BYTES", 1000)
    files = {"a/empty": b"", "a/even": secrets.token_bytes(3000), "odd": secrets.token_bytes(12_345)}
    for name, content in files.items():
        folder.write(name, content)
    tree = trees.BucketTree(folder.location)
    copy = tree.copy(tree.sizes(), Limit(Data()), tmp_path)
    assert {name: (copy.root / name).read_bytes() for name in copy.sizes()} == files


def test_each_picture_is_fetched_once_over_epochs_and_restarts(folder, proxy, tmp_path):
    write_photos(photos := tmp_path / "photos", 45)
    for path in photos.rglob("*.*"):
        folder.write(path.relative_to(photos).as_posix(), path.read_bytes())
    data = load_data(Data(path=folder.location), needs=Needs(streaming=True, scratch=tmp_path)).framed(FRAME)

    def epochs(data):
        with batches(data) as made:  # with new decoding processes, as after a restart
            return torch.cat([images_of(made.train(step)) for step in range(5)])

    expected = epochs(streamed(photos))
    assert torch.equal(epochs(data), expected)
    assert any(map(is_part, proxy.requests))
    proxy.requests.clear()
    assert (torch.equal(epochs(data), expected), proxy.requests) == (True, [])


def test_only_what_the_bucket_lacks_is_uploaded(folder, tmp_path):
    def write(files):
        root = tmp_path / secrets.token_hex(4)
        for name, content in files.items():
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            (root / name).write_bytes(content)
        return Dataset.read(root)

    large = secrets.token_bytes(17 << 20)
    first = {"cat/1.jpg": b"1", "cat/2.jpg": b"2", "cat/3.jpg": b"3", "cat/4.jpg": b"4", "large": large}
    earlier = write(first)
    assert upload(folder.location, earlier) == set(first)
    folder.write(f"{earlier.path}/cat/4.jpg", b"x")
    one_bit_off = large[:9_000_000] + bytes([large[9_000_000] ^ 1]) + large[9_000_001:]
    second = {"cat/1.jpg": b"1", "dog/2.jpg": b"2", "renamed": large}
    lacking = {"cat/3.jpg": b"y", "cat/4.jpg": b"4", "cat/5.jpg": b"5", "large": one_bit_off}
    assert upload(folder.location, later := write(second | lacking)) == set(lacking)
    assert stored_files(folder.location, later) == second | lacking


def test_next_start_aborts_the_uploads_of_a_dead_one_and_no_others(folder, server):
    theirs = ["data.tar", "other-run/model.pt"]
    for name in [f"{RunStore.begin(folder, 0).start.subfolder}/step-0000000001.ckpt", "model.pt", *theirs]:
        server.client().create_multipart_upload(Bucket=server.bucket, Key=key(folder, name))
    assert len(unfinished(server, folder)) == 4
    RunStore.begin(folder, 1)
    assert unfinished(server, folder) == theirs


def test_outage_loses_nothing_and_shows_until_it_ends(folder: Folder, server: S3Server) -> None:
    store, shipper = RunStore.begin(folder, 0, patience=0), LogShipper(folder, 0, 0)
    saver, weights = BackgroundSaver(store, keep=1), secrets.token_bytes(10_000_000)
    saver.submit(1, {}, lambda: weights)
    assert saver.flush(60)

    server.stop()
    shipper.write("during the outage\n")
    store.append_history([row(2)])
    saver.submit(2, {}, lambda: b"lost")
    assert not saver.flush(120)
    assert server.endpoint in (saver.state.error or "")
    with pytest.raises(StorageError):
        newest_checkpoint(folder)
    with pytest.raises(StorageError) as failure:
        store.publish(b"model", result())
    assert failure.value.reason == Reason.STORAGE_FAILED

    server.start()
    assert (newest(folder), read_result(folder)) == ((1, weights), None)
    saver.submit(3, {}, lambda: b"three")
    assert saver.flush(60)
    assert shipper.close(60)
    assert (saver.state.error, newest(folder)) == (None, (3, b"three"))
    assert (read_history(folder), read_log(folder, 0)) == ([row(2)], "during the outage\n")


def commit(folder, start, changes, tmp_path):
    """Of a worker that begins with what is stored, and writes these files."""
    stored, copy = read_work(folder), WorkCopy(work := tmp_path / secrets.token_hex(4), {})
    copy.restore(stored, lambda: None)
    for name, content in changes.items():
        (work / name).unlink() if content is None else (work / name).write_bytes(content)
    copy.look(journal_of(work, "0"), 0, None, thoroughly=False)
    with generations.PieceWriter(folder, start, generations.pieces_in(stored.entries)) as pieces:
        uploaded = copy.upload(pieces, lambda: True)
    writer = generations.GenerationWriter(folder, start, stored)
    writer.commit(uploaded)
    return writer


def work_in(folder):
    work = read_work(folder)
    return {name: b"".join(work.content(name)) for name in work.entries}


def plain_work_in(folder):
    return {name.removeprefix("work/"): folder.read(name) for name in folder.names("work")}


def test_work_of_release_a4f7adc_opens_and_goes_on_in_generations(folder, tmp_path):
    released = Path(__file__).with_name("released") / "a4f7adc/runs/ddp/work"
    files = {file.name: file.read_bytes() for file in released.iterdir()}
    for name, content in files.items():
        folder.write(f"work/{name}", content)
    assert work_in(folder) == files
    changes = {"weights-0.pt": b"new", "weights-1.pt": None}
    writer = commit(folder, RunStore.begin(folder, 0).start, changes, tmp_path)
    assert work_in(folder) == {"weights-0.pt": b"new", "weights-2.pt": files["weights-2.pt"]}
    writer.copy_plainly(lambda: True)
    assert plain_work_in(folder) == work_in(folder)


def test_thousands_of_small_files_take_few_requests(folder, proxy, tmp_path):
    files = {str(number): b"%d" % number for number in range(2000)}
    commit(folder, RunStore.begin(folder, 0).start, files, tmp_path)
    assert (work_in(folder), len(proxy.requests) < 30) == (files, True)


def test_next_start_makes_the_plain_copies_that_the_last_had_no_time_for(folder, tmp_path):
    commit(folder, RunStore.begin(folder, 0).start, {"first": b"1"}, tmp_path).copy_plainly(lambda: False)
    assert plain_work_in(folder) == {}
    commit(folder, RunStore.begin(folder, 1).start, {"second": b"2"}, tmp_path).copy_plainly(lambda: True)
    assert plain_work_in(folder) == {"first": b"1", "second": b"2"}


def without_part_copies(request, forward):
    is_copy = "partNumber" in request.path and not request.body
    return servers.refusal(501, "NotImplemented") if is_copy else forward(request)


@pytest.mark.parametrize("quirk", [None, without_part_copies])
def test_large_file_is_stored_once_when_the_run_is_over(folder, request, large, monkeypatch, tmp_path, quirk):
    monkeypatch.setattr(generations, "PIECE_BYTES", 5 * 2**20)
    if quirk:
        request.getfixturevalue("proxy").quirk = quirk
    writer = commit(folder, RunStore.begin(folder, 0).start, {"large": large}, tmp_path)
    read_work(folder).copy_to(tmp_path, ["large"])
    writer.finish()
    assert (tmp_path / "large").read_bytes() == large
    assert work_in(folder) == plain_work_in(folder) == {"large": large}
    assert folder.names(".work") == [writer.stored.generation]


def test_superseded_start_stores_no_generation_and_deletes_none(folder, tmp_path):
    old = RunStore.begin(folder, 0).start
    commit(folder, RunStore.begin(folder, 1).start, {"saved": b"newer"}, tmp_path)
    with pytest.raises(SupersededError):
        commit(folder, old, {"saved": b"stale"}, tmp_path)
    assert work_in(folder) == {"saved": b"newer"}


def test_generation_cannot_lead_out_of_the_folder(folder, tmp_path):
    file, link = Entry("file", 0o644, 0), Entry("link", 0o777, 0, target=str(tmp_path))
    entries = {"../out": file, str(tmp_path / "out"): file, "link": link, "link/out": file}
    folder.write(".work/0-0-00000000/generation-1.json.gz", StoredWork(folder, entries).encode())
    (root := tmp_path / "work").mkdir()
    (work := read_work(folder)).copy_to(root, work.entries)
    assert (list(work.entries), list(tmp_path.iterdir())) == (["link"], [root])


def test_work_is_fetched_as_it_was_and_removed_without_the_users_object(folder, tmp_path):
    saves = (
        'cd "$MNIST_OUTPUT_DIR"; mkdir -p empty step; seq 2500000 > step/large; echo 1 > small; '
        'chmod 700 small; touch -t 202601010000 small; ln -s "$PWD/step" latest'
    )
    Trainers(tmp_path).start([*TRAIN, "--output", folder.location, "--", "sh", "-c", saves]).completes()
    root, _, name = folder.location.rpartition("/")
    export(root, name, stream := io.BytesIO(), everything=False)
    (tmp_path / "got").mkdir()
    unpack(io.BytesIO(stream.getvalue()), tmp_path / "got")
    work = tmp_path / "got/work"
    assert (work / "latest/large").read_text().split() == list(map(str, range(1, 2500001)))
    assert ((work / "latest").readlink(), (work / "empty").is_dir()) == (Path("step"), True)
    small = (work / "small").stat()
    assert (small.st_mode & 0o777, time.localtime(small.st_mtime)[:4]) == (0o700, (2026, 1, 1, 0))
    folder.write("work/notes", b"mine")
    assert remove_run(folder) == ["work/notes"]
