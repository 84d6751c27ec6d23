"""What submit makes of --dataset and --pretrained, and how the files arrive."""

import io
import os

import pytest

from mnist_api.documents import parse_documents
from mnist_api.failure import TrainingError
from mnist_client import MnistError
from mnist_client.kube.kubectl import Kubectl
from mnist_client.submit.data import choose_storage
from mnist_client.submit.dataset import Dataset
from mnist_store.commands import put_upload, stored_names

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
