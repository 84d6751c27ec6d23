"""The store's command lines, word for word as the client sends them to the images of any release."""

import hashlib
import io
import json
import subprocess
import sys
import tarfile

FOLDER = "team/demo-0a1b2c3d-0000-4000-8000-000000000001"
DIGEST = "ab" * 16


def store(module, root, *words, given=b"", code=0):
    command = [sys.executable, "-m", f"mnist_store.{module}", f"--root={root}", *words]
    done = subprocess.run(command, input=given, capture_output=True)
    assert done.returncode == code, done.stderr
    return done.stderr.decode() if code else done.stdout


def test_archive_is_stored_only_whole_and_comes_back(tmp_path):
    digest = hashlib.sha256(b"project").hexdigest()
    assert "cut short" in store("archives", tmp_path, "put", digest, given=b"proj", code=1)
    assert "no longer holds" in store("archives", tmp_path, "get", "--", f"code/{digest}.tar.gz", code=1)
    store("archives", tmp_path, "put", digest, given=b"project")
    assert store("archives", tmp_path, "get", "--", f"code/{digest}.tar.gz") == b"project"


def test_upload_is_listed_and_removed(tmp_path):
    member = tarfile.TarInfo("a/1.jpg")
    member.size, member.pax_headers = 3, {"MNIST.sha256": hashlib.sha256(b"one").hexdigest()}
    with tarfile.open(fileobj=(packed := io.BytesIO()), mode="w") as archive:
        archive.addfile(member, io.BytesIO(b"one"))
    store("uploads", tmp_path, "put", DIGEST, given=packed.getvalue())
    assert json.loads(store("uploads", tmp_path, "list", DIGEST)) == ["a/1.jpg"]
    assert json.loads(store("commands", tmp_path, "contents", "--"))["uploads"] == {f"datasets/{DIGEST}": 1}
    assert json.loads(store("commands", tmp_path, "remove", "--", f"datasets/{DIGEST}")) is None
    assert not (tmp_path / "datasets" / DIGEST).exists()


def test_unfinished_run_is_found_by_its_name_and_exported_on_request(tmp_path):
    (tmp_path / FOLDER).mkdir(parents=True)
    (tmp_path / FOLDER / "manifest.yaml").write_text("kind: MnistTraining")
    assert "pass --all" in store("export", tmp_path, f"--folder={FOLDER}", code=1)
    with tarfile.open(fileobj=io.BytesIO(store("export", tmp_path, "--run=team/demo", "--all"))) as archive:
        assert archive.getnames() == ["manifest.yaml", ".inventory.json"]
