"""What submit makes of --dataset and --pretrained, and how the files arrive."""

import io
import os
import shutil

import pytest

from mnist_api.documents import parse_documents
from mnist_api.failure import TrainingError
from mnist_client import MnistError
from mnist_client.kube.connection import ClusterError
from mnist_client.kube.kubectl import Kubectl
from mnist_client.submit.data import choose_storage
from mnist_client.submit.dataset import Dataset
from mnist_store.upload_files import put_upload, reuse_files, stored_names
from tests.uploads import stored_files, upload

FILES = {"a/1.jpg": b"one", "a/é $(x).jpg": b"", "b/large.jpg": bytes(9 << 20)}


@pytest.fixture
def photos(tmp_path):
    for name, content in (FILES | {".cache/x": b"", "a/.DS_Store": b""}).items():
        (tmp_path / "photos" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "photos" / name).write_bytes(content)
    return Dataset.read(tmp_path / "photos")


def packed(dataset, names):
    dataset.pack(stream := io.BytesIO(), list(names))
    return stream.getvalue()


def test_flags_name_what_is_uploaded_by_its_content(plugin, photos, tmp_path):
    def recipe(*flags):
        return parse_documents(plugin("submit", "a", "--dry-run", *flags).out)[0]["spec"]["recipe"]

    assert recipe("--dataset", "photos", "--pretrained") == {
        "data": {"path": photos.path},
        "pretrained": True,
    }
    assert recipe("--pretrained", "photos/a/1.jpg")["pretrained"].endswith("/1.jpg")
    assert recipe("--dataset", "s3://sets/leaves")["data"] == {"path": "s3://sets/leaves"}
    (tmp_path / "photos/a/1.jpg").write_bytes(b"two")
    assert recipe("--dataset", "photos")["data"]["path"] != photos.path
    assert "or a path on this machine" in plugin("submit", "--dataset", "fotos", code=1).err
    assert "put the run's NAME before the flag" in plugin("submit", "--pretrained", "leaves", code=1).err


def test_upload_that_is_cut_short_leaves_whole_files_and_goes_on(photos, tmp_path):
    root = str(tmp_path / "storage")
    with pytest.raises(TrainingError, match="cut short"):
        put_upload(root, photos.digest, io.BytesIO(packed(photos, photos.files)[: 5 << 20]))
    rest = photos.files.keys() - stored_names(root, photos.digest)
    assert rest == {"b/large.jpg"}
    put_upload(root, photos.digest, io.BytesIO(packed(photos, rest)))
    there = tmp_path / "storage" / photos.path
    assert {
        str(each.relative_to(there)): each.read_bytes() for each in there.rglob("*") if each.is_file()
    } == FILES


def test_file_that_changes_on_its_way_is_not_stored(photos, tmp_path):
    (tmp_path / "photos/a/1.jpg").write_bytes(b"two")
    with pytest.raises(TrainingError, match="changed while it was sent"):
        put_upload(str(tmp_path / "storage"), photos.digest, io.BytesIO(packed(photos, photos.files)))
    assert not stored_names(str(tmp_path / "storage"), photos.digest)


def test_changed_folder_shares_its_other_files_with_the_upload_before(photos, tmp_path):
    root = str(storage := tmp_path / "storage")
    assert upload(root, photos) == set(FILES)
    (tmp_path / "photos/a/1.jpg").write_bytes(b"two")
    assert upload(root, changed := Dataset.read(tmp_path / "photos")) == {"a/1.jpg"}
    assert (storage / changed.path / "b/large.jpg").samefile(storage / photos.path / "b/large.jpg")
    assert stored_files(root, photos) == FILES
    shutil.rmtree(storage / photos.path)
    assert stored_files(root, changed) == FILES | {"a/1.jpg": b"two"}


def test_volume_without_hard_links_gets_copies(photos, tmp_path, monkeypatch):
    def refuse(*_):
        raise PermissionError

    put_upload(root := str(tmp_path / "storage"), "earlier", io.BytesIO(packed(photos, photos.files)))
    monkeypatch.setattr(os, "link", refuse)
    reuse_files(root, photos.digest, {name: file[1:] for name, file in photos.files.items()})
    assert stored_files(root, photos) == FILES
    with pytest.raises(TrainingError, match="no plain file within the data"):
        reuse_files(root, photos.digest, {"../1.jpg": photos.files["a/1.jpg"][1:]})


def test_image_that_cannot_reuse_files_gets_them_all(photos, tmp_path):
    def as_released(verb):
        if verb == "reuse":
            raise ClusterError("argument verb: invalid choice: 'reuse' (choose from 'put', 'list')")

    assert upload(root := str(tmp_path / "storage"), photos, before=as_released) == set(FILES)
    assert stored_files(root, photos) == FILES


@pytest.mark.parametrize(
    ("storage", "outcome"),
    [
        ({"claimTemplate": {}}, {"claimTemplate": {"size": "5Gi"}}),
        ({"claimTemplate": {"size": "1G"}}, {"claimTemplate": {"size": "1G"}}),
        ({"claimName": "mine"}, {"claimName": "mine"}),
        ({"claimTemplate": {"size": "1Mi"}}, "the claim has 1Mi: raise its size"),
        ({"none": {}}, "the run has no storage"),
    ],
)
def test_new_claim_gets_room_for_the_data(cluster, photos, storage, outcome):
    spec = {"recipe": {"data": {"path": photos.path}}, "storage": storage}
    if isinstance(outcome, str):
        with pytest.raises(MnistError, match=outcome):
            choose_storage(Kubectl(), spec, [photos])
    else:
        choose_storage(Kubectl(), spec, [photos])
        assert spec["storage"] == outcome


def test_upload_through_kubectl_ends_its_input_and_a_refusal_is_not_a_broken_pipe(
    photos, tmp_path, monkeypatch
):
    (tmp_path / "kubectl").write_text('#!/bin/sh\n[ "$3" = full ] && echo no room >&2 && exit 1\nwc -c\n')
    (tmp_path / "kubectl").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")

    def send(pod):
        with Kubectl().execute(
            pod, "put", write=lambda stdin: photos.pack(stdin, list(photos.files))
        ) as output:
            return output.read()

    assert int(send("pod")) == len(packed(photos, photos.files))
    with pytest.raises(MnistError, match=r"^no room$"):
        send("full")
