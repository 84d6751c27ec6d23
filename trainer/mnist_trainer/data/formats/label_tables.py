"""Pictures whose labels are in a CSV, with a row for each: labels.csv, or train.csv and test.csv."""

import itertools
import logging
import posixpath
import re
import unicodedata
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from mnist_api.recipe import Data
from mnist_trainer.data.dataset import invalid_data
from mnist_trainer.data.formats.columns import LABEL_HEADINGS, label_beside_pictures, split_column
from mnist_trainer.data.formats.image_folders import folders_of
from mnist_trainer.data.formats.lines import DELIMITERS, Lines, split_cells
from mnist_trainer.data.formats.roles import role_of, role_of_name, stated_role, words
from mnist_trainer.data.formats.streams import open_plain
from mnist_trainer.data.labels import label_text, say_merged, summarise
from mnist_trainer.data.picture import EXTENSIONS
from mnist_trainer.data.streaming.encoded import FileSource
from mnist_trainer.data.streaming.survey import Listing
from mnist_trainer.data.trees import Sizes, Tree, say_unused

log = logging.getLogger(__name__)
_MOST_COLUMNS = 100  # a wider table holds pixels
_FIRST_ROWS = 200
_FILLERS = {"data", "files", "image", "images", "img", "imgs", "jpg", "photos", "pictures", "seg", "set"}
_ROW_NUMBERS = re.compile(r"|index|row|unnamed: \d+", re.IGNORECASE)


class _LabelledPicture(NamedTuple):
    picture: str
    role: str
    label: str


class _Layout(NamedTuple):
    rows: Iterator[tuple[int, list[str]]]
    """Those below the header, with their line numbers."""
    headings: list[str]
    picture: int
    label: int | None
    split: int | None


class _Finder:
    """A table may give a picture's path, its file name or only its stem, or a path of another machine."""

    def __init__(self, pictures: Sizes) -> None:
        self._by_file: dict[str, list[str]] = {}
        self.folders = {_as_path(folder).rpartition("/")[2] for folder in folders_of(pictures)} - {""}
        for name in pictures:
            file = _as_path(name).rpartition("/")[2].casefold()
            for key in {file, posixpath.splitext(file)[0]}:
                self._by_file.setdefault(key, []).append(name)

    def candidates(self, cell: str) -> list[str]:
        *folders, file = _as_path(cell).split("/")
        found = self._by_file.get(file.casefold(), [])
        if folders and folders[-1] in self.folders:
            return [name for name in found if _as_path(name).split("/")[-2:-1] == folders[-1:]]
        return found

    def find(self, cell: str, table: str, role: str | None) -> list[str]:
        """The best fitting: by the path in the cell, then beside the table, then of the same split."""
        if len(candidates := self.candidates(cell)) < 2:
            return candidates
        (file, *given), beside = _as_path(cell).split("/")[::-1], posixpath.dirname(table)

        def fit(name: str) -> tuple[int, bool, bool, bool]:
            own, *folders = _as_path(name).split("/")[::-1]
            shared = len(list(itertools.takewhile(bool, map(str.__eq__, given, folders))))
            in_role = (_role_of_picture(name) or "train") == (role or "train")
            return shared, bool(beside) and name.startswith(f"{beside}/"), in_role, own.startswith(file)

        best = max(map(fit, candidates))
        return [name for name in candidates if fit(name) == best]


def _role_of_picture(name: str, label: str | None = None) -> str | None:
    """By the outermost folder that is a split's and no class's, as train or test_tube may be."""
    folders = [each for each in name.split("/")[:-1] if len(set(words(each)) - _FILLERS) == 1]
    return next(filter(None, map(role_of, folders[:-1] if folders[-1:] == [label] else folders)), None)


def names_pictures(path: Path) -> bool:
    """Whether file names are among its first cells."""
    with open_plain(path) as stream:
        start = stream.read(1 << 14).replace(b"\0", b"").decode("latin-1")
    return any(map(EXTENSIONS.search, re.split(r'[\s,;|"]', start)))


def holds_pixels(path: Path, options: Data) -> bool:
    return not _first_rows(Lines(path, options))[1]


def list_tables(tree: Tree, pictures: Sizes, tables: dict[str, Path], options: Data) -> Listing | None:
    """`tables` has each CSV's name, and a local file with its content. None if none names the pictures."""
    finder, entries, unlabelled, missing = _Finder(pictures), dict[str, _LabelledPicture](), [], list[str]()
    for name, path in tables.items():
        if "submission" in words(name):  # Kaggle's, whose labels are made up
            continue
        where = f"{tree.location}/{name}"
        layout = _layout(Lines(path, options), finder, options, where)
        if layout and layout.label is None:
            unlabelled.append(where)
        elif layout and _gives_the_labels(name, layout, finder, options):
            _add_each_once(entries, _entries(layout, finder, name, where, missing), name, where)
    if unlabelled and not entries:
        which = f"column {options.label_column!r}" if options.label_column else "column of labels"
        raise invalid_data(f"{unlabelled[0]} has no {which}: add one, or correct recipe.data.labelColumn")
    _handle_missing(missing, tree, options)
    return _listing(tree, pictures, entries, options) if entries else None


def _gives_the_labels(table: str, layout: _Layout, finder: _Finder, options: Data) -> bool:
    """Folders of classes win over a column that is not clearly the label. The log says which it is."""
    assert layout.label is not None
    picture, label = layout.headings[layout.picture], layout.headings[layout.label]
    in_classes = sum(not role_of(folder) for folder in finder.folders) > 1
    if in_classes and not options.label_column and label.casefold() not in sum(LABEL_HEADINGS, ()):
        log.info("%s: to take its column %r as the labels, set recipe.data.labelColumn", table, label)
        return False
    used = layout.picture, layout.label, layout.split
    unused = [each for n, each in enumerate(layout.headings) if n not in used and each]
    rest = f", ignoring {summarise(unused)}" if unused else ""
    log.info("%s: taking %r as the picture and %r as its label%s", table, picture, label, rest)
    return True


def _add_each_once(
    entries: dict[str, _LabelledPicture], new: Iterator[_LabelledPicture], table: str, where: str
) -> None:
    repeated = []
    for entry in new:
        if (earlier := entries.setdefault(entry.picture, entry)) != entry:
            raise invalid_data(
                f"{where} has {entry.picture} as {entry.label!r} for {entry.role}, and it is also "
                f"listed as {earlier.label!r} for {earlier.role}: list each picture once"
            )
        if earlier is not entry:
            repeated.append(entry.picture)
    if repeated:
        log.warning("%s: these pictures are listed again, and count once: %s", table, summarise(repeated))


def _listing(tree: Tree, pictures: Sizes, entries: dict[str, _LabelledPicture], options: Data) -> Listing:
    listed = {name: size for name, size in pictures.items() if name in entries}
    say_unused(pictures, entries, "which no table gives a label")
    roles = [entries[name].role for name in listed]
    if len(set(roles)) == 1 and not any(_role_of_picture(name) == "train" for name in pictures):
        roles = ["train"] * len(roles)
    if "train" not in roles:
        raise invalid_data(f"{tree.location} has labels for no training split: add a train.csv")
    return Listing(FileSource(tree, listed, options), roles, [entries[name].label for name in listed])


def _as_path(cell: str) -> str:
    return unicodedata.normalize("NFC", cell.strip().replace("\\", "/"))


def _usual_width(rows: list[list[str]]) -> int:
    widths = Counter(map(len, rows))
    return max(widths, key=lambda width: (widths[width], width), default=0)


def _first_rows(lines: Lines) -> tuple[str, list[list[str]]]:
    sample = lines.sample()
    widths = {each: _usual_width(split_cells(sample, each)) for each in DELIMITERS[:-1]}
    delimiter = next((each for each, width in widths.items() if width > 1), ",")
    if widths[delimiter] > _MOST_COLUMNS:
        return delimiter, []
    return delimiter, [cells for _, cells in itertools.islice(lines.rows(delimiter), _FIRST_ROWS)]


def _likely_columns(rows: list[list[str]], finder: _Finder) -> list[int]:
    """Those that may name the pictures, the likeliest first."""
    # Distinct cells count, and those with an extension more, as a label or a row's number may be a stem too.
    votes = Counter[int]()
    for column, cell in sorted({each for row in rows for each in enumerate(row)}):
        votes[column] += bool(finder.candidates(cell)) + bool(EXTENSIONS.search(cell.strip()))
    if not +votes or 2 * max(votes.values()) < len(rows) - 1:
        return []
    return [column for column, count in votes.most_common() if count > 0.75 * max(votes.values())]


def _layout(lines: Lines, finder: _Finder, options: Data, where: str) -> _Layout | None:
    delimiter, rows = _first_rows(lines)
    if not (close := _likely_columns(rows, finder)):
        return None
    width, body = _usual_width(rows), lines.rows(delimiter)
    line, first = next((line, cells) for line, cells in lines.rows(delimiter) if len(cells) >= width)
    corner = dict(enumerate(first)).get(close[0], "")
    if finder.candidates(corner) or EXTENSIONS.search(corner):
        headings = [f"column {n + 1}" for n in range(width)]
    else:
        headings = [cell.strip() for cell in first]
        body = ((number, cells) for number, cells in body if number > line and cells != first)
    if (picture := _picture_column(close, headings, rows, finder, where)) is None:
        return None
    label = label_beside_pictures(headings[:picture] + headings[picture + 1 :], options.label_column, where)
    label_column = None if label is None else headings.index(label)
    return _Layout(body, headings, picture, label_column, split_column(headings))


def _picture_column(
    close: list[int], headings: list[str], rows: list[list[str]], finder: _Finder, where: str
) -> int | None:
    """The one of the `close` columns that names the pictures."""
    close = [column for column in close if column < len(headings)]
    if not (close := [column for column in close if not _ROW_NUMBERS.fullmatch(headings[column])] or close):
        return None
    picture = close[0]
    for row, other in itertools.product(rows[1:], close[1:]):
        named = [{*finder.candidates(row[column])} for column in (picture, other) if column < len(row)]
        if len(named) == 2 and all(named) and named[0].isdisjoint(named[1]):
            raise invalid_data(
                f"{where} may name the pictures in {headings[picture]!r} or in {headings[other]!r}: "
                "write their file names with the extension"
            )
    return picture


def _entries(
    layout: _Layout, finder: _Finder, table: str, where: str, missing: list[str]
) -> Iterator[_LabelledPicture]:
    assert layout.label is not None
    texts, role_of_table = dict[str, str](), role_of_name(table)
    for line, cells in layout.rows:
        at, row = f"{where}, line {line},", dict(enumerate(cells))
        cell, written, role = row.get(layout.picture, ""), row.get(layout.label, ""), role_of_table
        if layout.split is not None:
            role = stated_role(row.get(layout.split), at)
        if len(found := finder.find(cell, table, role)) > 1:
            raise invalid_data(f"{at} names {cell}, which may be {' or '.join(found[:2])}: write its path")
        if not found:
            missing.append(f"{cell.strip()!r} ({table}, line {line})")
            continue
        if written not in texts:
            texts[written] = label_text(written, at)
        role = role or _role_of_picture(found[0], texts[written]) or "train"
        yield _LabelledPicture(found[0], role, texts[written])
    say_merged(texts, table)


def _handle_missing(missing: list[str], tree: Tree, options: Data) -> None:
    for each in missing:
        log.warning("%sthere is no picture %s", "skipping: " if options.skip_unreadable else "", each)
    if missing and not options.skip_unreadable:
        raise invalid_data(
            f"{tree.location} lacks {len(missing)} of the pictures that are listed: {summarise(missing, 5)}: "
            "add them, or set recipe.data.skipUnreadable to go on without them"
        )
