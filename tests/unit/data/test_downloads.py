"""recipe.data.url and Fashion-MNIST's sources, from a server on loopback."""

import hashlib
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from mnist_api.failure import TrainingError
from mnist_api.recipe import Data
from mnist_api.urls import without_secrets
from mnist_trainer.data import download
from mnist_trainer.data.load import load_data
from mnist_trainer.data.mnist import VARIANTS, load_mnist
from mnist_trainer.data.source import with_source
from tests.file_server import serve_files
from tests.own_data import bars, write_csv, write_idx
from tests.unit.data.loading import load, refusal

IMAGES, LABELS = bars(20, shape=(1, 28, 28), classes=10)


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    with serve_files(tmp_path / "served") as server:
        server.pauses = []
        monkeypatch.setattr(download, "time", SimpleNamespace(sleep=server.pauses.append))
        yield server


@pytest.fixture
def source(server):
    checksum = hashlib.sha256(write_csv(server.folder / "set", IMAGES, LABELS).read_bytes()).hexdigest()
    return {"url": f"{server.url}/set?token=secret", "sha256": checksum.upper()}


def test_url_is_fetched_once_through_passing_faults_and_a_damaged_copy_mends(server, source, tmp_path):
    server.faults = ["busy", "cut"]
    assert load(**source).fingerprint == load(**source).fingerprint == load(server.folder / "set").fingerprint
    assert (server.requests, server.pauses) == (3, [0, 1, 4])
    next((tmp_path / "cache").rglob("set")).write_text("damaged")
    assert len(load(**source).train) == 10
    assert server.requests == 4


@pytest.mark.parametrize(
    ("faults", "changes", "cause"),
    [
        ([], {"sha256": "0" * 64}, "has the SHA-256"),
        ([], {"size_limit": "1Ki"}, "past its limit"),
        (["no length"], {"size_limit": "1Ki"}, "past its limit"),
        (["busy"] * 3, {"reason": "StorageFailed"}, "HTTP 503"),
    ],
)
def test_bad_download_is_refused_and_not_kept(server, source, tmp_path, faults, changes, cause):
    server.faults = list(faults)
    message = refusal(**source | changes)
    assert cause in message
    assert "secret" not in message
    assert not [file for file in (tmp_path / "cache").rglob("*") if file.is_file() and file.name != ".lock"]


def test_wrong_url_is_not_tried_again(server):
    assert "HTTP 404" in refusal(url=f"{server.url}/absent", sha256="0" * 64)
    assert server.requests == 1


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("https://host/a.zip?X-Amz-Signature=secret", "https://host/a.zip"),
        ("https://me:secret@host:8443/a.zip#secret", "https://host:8443/a.zip"),
        ("https://host?user=me@secret", "https://host"),
        ("https://host/set@2/a.zip", "https://host/set@2/a.zip"),
    ],
)
def test_url_is_shown_without_what_grants_access(url, shown):
    assert without_secrets(url) == shown


def test_url_in_place_of_a_path_is_refused_without_its_signature():
    url = "https://host/a.zip?signature=secret"
    assert refusal(url).startswith("recipe.data.path is https://host/a.zip: for a URL")
    with pytest.raises(TrainingError, match=r"^'https://host/a\.zip' is no data set"):
        with_source(Data(), url)


def write_four(folder, images=IMAGES, zipped=False):
    for prefix in ("train", "t10k"):
        write_idx(folder, images[:, 0], LABELS, prefix=prefix, zipped=zipped)


@pytest.fixture
def small_fashion(tmp_path, monkeypatch, server):
    write_four(tmp_path / "original")
    files = [
        replace(
            file,
            shape=(20, *file.shape[1:]),
            sha256=hashlib.sha256((tmp_path / "original" / file.name).read_bytes()).hexdigest(),
        )
        for file in VARIANTS["fashion-mnist"].files
    ]
    small = replace(VARIANTS["fashion-mnist"], files=files, installed=(tmp_path / "debian",))
    monkeypatch.setitem(VARIANTS, "fashion-mnist", small)
    return lambda: load_data(Data(name="fashion-mnist"), tmp_path / "data")


@pytest.mark.parametrize("place", ["data", "data/fashion-mnist", "data/FashionMNIST/raw", "debian"])
def test_fashion_is_found_and_not_mistaken_for_mnist(tmp_path, small_fashion, place):
    write_four(tmp_path / "data", IMAGES[::-1], zipped=True)
    write_four(tmp_path / place)
    np.testing.assert_array_equal(small_fashion().train.images, IMAGES)
    assert small_fashion().class_names[9] == "Ankle boot"


def test_fashion_comes_from_a_mirror_once_and_never_when_mirrors_are_off(server, small_fashion, monkeypatch):
    with pytest.raises(TrainingError, match=r"MNIST_MIRRORS is empty.*dataset-fashion-mnist"):
        small_fashion()
    write_four(server.folder / "fashion-mnist", zipped=True)
    monkeypatch.setenv("MNIST_MIRRORS", server.url)
    assert small_fashion().fingerprint == small_fashion().fingerprint
    assert server.requests == 4


def test_fashion_is_fetched_where_nothing_can_be_written(server, small_fashion, monkeypatch, tmp_path):
    write_four(server.folder / "fashion-mnist", zipped=True)
    monkeypatch.setenv("MNIST_MIRRORS", server.url)
    (tmp_path / "cache").touch()
    np.testing.assert_array_equal(small_fashion().train.images, IMAGES)
    assert not (tmp_path / "data").exists()


def test_image_build_copies_fashion_from_the_debian_package(tmp_path, small_fashion):
    write_four(tmp_path / "data", IMAGES[::-1])
    write_four(tmp_path / "debian", zipped=True)
    load_mnist(tmp_path / "data", "fashion-mnist")
    for original in (tmp_path / "original").iterdir():
        assert (tmp_path / "data/fashion-mnist" / original.name).read_bytes() == original.read_bytes()


def test_damaged_fashion_is_named(tmp_path, small_fashion):
    write_four(tmp_path / "data/fashion-mnist", IMAGES[::-1])
    with pytest.raises(TrainingError, match="t10k-images-idx3-ubyte has a wrong checksum"):
        small_fashion()
