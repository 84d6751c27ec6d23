import gzip
import os
import tarfile

import pytest

from mnist_api import code_archive
from mnist_api.failure import TrainingError
from mnist_supervisor.project import code
from tests.archives import archive, entry

GOOD = {"first.py": "1"}


def test_layout_and_the_executable_bit_are_kept(tmp_path):
    packed = archive(
        {"./a/b/é .txt": "text", "run": "#!/bin/sh"},
        entry("empty", type=tarfile.DIRTYPE),
        entry(".", type=tarfile.DIRTYPE),
    )
    assert code.unpack(packed, tmp_path) == {"a/b/é .txt", "run"}
    assert ((tmp_path / "a/b/é .txt").read_text(), (tmp_path / "empty").is_dir()) == ("text", True)
    assert [os.access(tmp_path / name, os.X_OK) for name in ("run", "a/b/é .txt")] == [True, False]


@pytest.mark.parametrize(
    ("packed", "words"),
    [
        (archive(GOOD | {"a/../../out": ""}), "outside itself"),
        (archive(GOOD, entry("link", type=tarfile.SYMTYPE, linkname="..")), "a link or a device"),
        (archive(GOOD, entry("link", type=tarfile.LNKTYPE, linkname="first.py")), "a link or a device"),
        (archive(GOOD, entry("pipe", type=tarfile.FIFOTYPE)), "a link or a device"),
        (archive(dict.fromkeys("abcdef", "")), "more than"),
        (gzip.compress(entry("huge", size=2 << 30).tobuf()), "more than 1 GiB"),
        (gzip.compress(entry("header", type=tarfile.XHDTYPE, size=1 << 29).tobuf()), "header is too long"),
        (archive(GOOD)[:-6], "not a whole .tar.gz"),
        (b"PK\x03\x04", "not a whole .tar.gz"),
        (b"", "not a whole .tar.gz"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_archive_is_refused_before_anything_is_written(tmp_path, monkeypatch, packed, words):
    monkeypatch.setattr(code_archive, "ARCHIVE_ENTRIES", 5)
    with pytest.raises(TrainingError, match=words) as refusal:
        code.unpack(packed, tmp_path / "in")
    assert (refusal.value.reason, list(tmp_path.iterdir())) == ("InvalidConfig", [])


def test_absolute_path_is_refused(tmp_path):
    with pytest.raises(TrainingError, match="outside itself"):
        code.unpack(archive({str(tmp_path / "out"): ""}), tmp_path / "in")
    assert not (tmp_path / "out").exists()
