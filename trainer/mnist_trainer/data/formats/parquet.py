"""Parquet files as Hugging Face lays them out: a column of encoded pictures, and one of labels."""

import contextlib
import io
import json
import logging
import os
import posixpath
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from filelock import FileLock

from mnist_api.recipe import Data
from mnist_trainer.data.dataset import invalid_data
from mnist_trainer.data.formats.columns import label_beside_pictures, split_column
from mnist_trainer.data.formats.roles import role_of_name, stated_role
from mnist_trainer.data.labels import label_texts, summarise
from mnist_trainer.data.picture import unreadable
from mnist_trainer.data.progress import with_progress
from mnist_trainer.data.streaming.encoded import EncodedSource
from mnist_trainer.data.streaming.survey import Listing
from mnist_trainer.data.trees import LocalTree, Sizes, Tree, say_left_out, say_unused

log = logging.getLogger(__name__)
_BATCH_ROWS, _BUFFER_BYTES = 64, 8 << 20
_OFFSET = np.dtype("<i8")


class _RowGroup(NamedTuple):
    file: str
    size: int
    number: int
    rows: int
    first_row: int
    """Within its file."""
    column: str


class ParquetSource(EncodedSource):
    """Parquet is read a row group at a time, so each is copied to the disk when it is first needed."""

    def __init__(self, tree: Tree, groups: list[_RowGroup], options: Data, scratch: Path | None) -> None:
        super().__init__(tree, options)
        self._groups, self._copies = groups, LocalTree.temporary(tree.location, scratch)
        self._starts = np.cumsum([0, *(group.rows for group in groups)])

    def __len__(self) -> int:
        return int(self._starts[-1])

    def name(self, row: int) -> str:
        index, place = self._locate(row)
        return f"{self._groups[index].file}, row {self._groups[index].first_row + place}"

    def _identity(self, row: int) -> str:
        return f"{self.name(row)} {self._groups[self._locate(row)[0]].size}"

    def _locate(self, row: int) -> tuple[int, int]:
        index = int(self._starts.searchsorted(row, "right")) - 1
        return index, row - int(self._starts[index])

    def _open(self, row: int) -> BinaryIO:
        index, place = self._locate(row)
        if not (path := self._copies.root / str(index)).exists():
            with FileLock(path.with_suffix(".lock")):
                if not path.exists():
                    self._copy(self._groups[index], path)
        with path.open("rb") as copy:
            copy.seek(place * _OFFSET.itemsize)
            start, stop = np.frombuffer(copy.read(2 * _OFFSET.itemsize), _OFFSET).tolist()
            if start == stop:
                where = f"{self.tree.location}/{self.name(row)},"
                raise unreadable(f"{where} holds no picture: save the data set with its pictures embedded")
            return io.BytesIO(os.pread(copy.fileno(), stop - start, start))

    def _copy(self, group: _RowGroup, path: Path) -> None:
        """Where each picture begins, and then the pictures."""
        with _opened(self.tree, group.file, group.size) as file, path.with_suffix(".new").open("wb") as copy:
            offsets = [copy.seek((group.rows + 1) * _OFFSET.itemsize)]
            for batch in file.iter_batches(_BATCH_ROWS, [group.number], [group.column], use_threads=False):
                for cell in batch.column(0).to_pylist():
                    copy.write((cell["bytes"] if isinstance(cell, dict) else cell) or b"")
                    offsets.append(copy.tell())
            copy.seek(0)
            copy.write(np.array(offsets, _OFFSET).data)
        path.with_suffix(".new").replace(path)


def list_parquet(tree: Tree, files: Sizes, options: Data, scratch: Path | None) -> Listing:
    groups, roles, labels, names, unlabelled = list[_RowGroup](), list[str](), list[Any](), None, []
    of_files = _roles(tree, files)
    for name, role in with_progress(of_files.items(), "reading the files' labels", len(files)):
        where = f"{tree.location}/{name}"
        with _opened(tree, name, files[name]) as file:
            pictures, label, its_names = _columns(file.schema_arrow, options, where)
            values = file.read([label], use_threads=False).column(0).to_pylist()
            splits = _splits(file, where) if role == "train" and len(set(of_files.values())) == 1 else None
            counts = [file.metadata.row_group(number).num_rows for number in range(file.num_row_groups)]
        if role != "train" and set(values) <= {-1, None}:  # how a competition withholds them
            unlabelled.append(name)
            continue
        if its_names and (strays := set(values).difference(range(len(its_names)))):
            stray = next(iter(strays))
            raise invalid_data(
                f"{where}, row {values.index(stray)}, has the label {stray}, which is none of its classes: "
                "label it, or remove it"
            )
        if groups and its_names != names:
            raise invalid_data(f"{where} has other classes than {groups[0].file}: give one data set")
        starts = np.cumsum([0, *counts]).tolist()
        groups += [
            _RowGroup(name, files[name], n, rows, starts[n], pictures) for n, rows in enumerate(counts)
        ]
        names = its_names
        roles += splits or [role] * len(values)
        labels += values
    say_left_out(unlabelled, "whose rows have no labels")
    roles = roles if len(set(roles)) > 1 or unlabelled else ["train"] * len(roles)
    if "train" not in roles:
        raise invalid_data(f"{tree.location} has no training rows: add some")
    source = ParquetSource(tree, groups, options, scratch)
    return Listing(source, roles, label_texts(labels, tree.location, options), names and _distinct(names))


def _distinct(names: list[str]) -> list[str]:
    """ImageNet has two classes named crane."""
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        log.warning("several classes share a name, so it gets their number: %s", summarise(repeated))
    return [f"{name} ({number})" if name in repeated else name for number, name in enumerate(names)]


def _splits(file: Any, where: str) -> list[str] | None:
    """Of each row, if a column says so."""
    if (column := split_column(names := file.schema_arrow.names)) is None:
        return None
    values = file.read([names[column]], use_threads=False).column(0).to_pylist()
    roles = {value: stated_role(value, where) for value in dict.fromkeys(values)}
    return [roles[value] for value in values]


@contextlib.contextmanager
def _opened(tree: Tree, name: str, size: int) -> Iterator[Any]:
    try:
        with tree.open(name, size, whole=False) as stream:
            yield pq.ParquetFile(stream, buffer_size=_BUFFER_BYTES, pre_buffer=False)
    except (pa.ArrowException, OSError) as error:
        if getattr(error, "errno", None):
            raise
        raise invalid_data(
            f"{tree.location}/{name} is no whole Parquet file ({error}): copy it again, or run git lfs pull"
        ) from None


def _roles(tree: Tree, files: Sizes) -> dict[str, str]:
    found = {name: role_of_name(name) for name in files}
    if len(set(found.values())) == 1:
        found = dict.fromkeys(files, "train")
    roles = {name: role for name, role in found.items() if role}
    say_unused(files, roles, "named neither train, test nor validation")
    folders = dict.fromkeys(posixpath.dirname(name) for name, role in roles.items() if role == "train")
    if len(folders) > 1:
        raise invalid_data(
            f"{tree.location} holds several data sets ({summarise(folders)}): give one's folder"
        )
    return roles


def _columns(schema: Any, options: Data, where: str) -> tuple[str, str, list[str] | None]:
    """That of the pictures, that of the labels, and the classes."""
    pictures = [field.name for field in schema if _holds_pictures(field.type)]
    pictures = [name for name in pictures if name in ("image", "img")] or pictures
    if len(pictures) != 1:
        raise invalid_data(
            f"{where} has the columns {summarise(schema.names)}: keep the encoded pictures in one named image"
        )
    try:
        features = json.loads(schema.metadata[b"huggingface"])["info"]["features"]
        classes = {name: list(map(str, each["names"])) for name, each in features.items() if "names" in each}
    except (KeyError, TypeError, ValueError, AttributeError):
        classes = {}
    plain = [each.name for each in schema if not pa.types.is_nested(each.type) and each.name != pictures[0]]
    named = [] if options.label_column else [name for name in plain if name in classes]
    if (label := label_beside_pictures(named or plain, options.label_column, where)) is None:
        raise invalid_data(f"{where} has the columns {summarise(schema.names)}: set recipe.data.labelColumn")
    return pictures[0], label, classes.get(label)


def _holds_pictures(kind: Any) -> bool:
    if pa.types.is_struct(kind):
        return bool(kind.get_field_index("bytes") >= 0)
    return bool(pa.types.is_binary(kind) or pa.types.is_large_binary(kind))
