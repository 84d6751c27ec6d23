"""Looks at a file, a folder or an s3:// URL, and hands it to the reader of its format."""

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path

from mnist_api.failure import TrainingError
from mnist_api.recipe import Data
from mnist_store.location import is_served
from mnist_trainer.data.dataset import Limit, Parts, invalid_data
from mnist_trainer.data.encoding import unclear_names
from mnist_trainer.data.formats import archive, idx_files, label_tables, npz, table, table_files
from mnist_trainer.data.formats.image_folders import (
    IF_FOLDERS,
    class_folders,
    find_pictures,
    folders_of,
    list_folders,
    refuse_unread_labels,
)
from mnist_trainer.data.formats.roles import role_of_name
from mnist_trainer.data.formats.streams import open_plain, spend_plain, zip_members
from mnist_trainer.data.labels import summarise
from mnist_trainer.data.streaming.survey import Listing
from mnist_trainer.data.trees import BucketTree, LocalTree, Sizes, Tree, say_unused

_COMPRESSED = r"(\.gz|\.bz2|\.xz)?$"
_PATTERNS = {
    "idx": re.compile(rf"(idx\d?([-._]\w*(byte|int|short|float|double))?|ubyte){_COMPRESSED}", re.IGNORECASE),
    "npz": re.compile(r"\.npz$", re.IGNORECASE),
    "csv": re.compile(rf"\.[ct]sv{_COMPRESSED}", re.IGNORECASE),
    "parquet": re.compile(r"\.(parquet|pq)$", re.IGNORECASE),
}
_OF_ARRAYS = {"idx": idx_files.read_idx, "npz": npz.read_npz, "csv": table.read_csv}
_KNOWN = "pictures in a folder for each class or with a table of labels, Parquet, IDX files, an .npz or a CSV"


def read_location(location: str, options: Data, scratch: Path | None) -> Parts | Listing:
    if "://" in location or is_served(location):
        return _read_bucket(BucketTree(location), options, scratch)
    if (path := Path(location)).is_dir():
        return _read_tree(tree := LocalTree(path), tree.sizes(), options, scratch)
    return _read_file(LocalTree(path.parent), path.name, options, scratch)


def _read_bucket(tree: BucketTree, options: Data, scratch: Path | None) -> Parts | Listing:
    if sizes := tree.sizes():
        return _read_tree(tree, sizes, options, scratch)
    above, _, name = tree.location.rpartition("/")
    if above == "s3:/" or (size := (parent := BucketTree(above)).size_of(name)) is None:
        raise invalid_data(f"there is no {tree.location}: correct recipe.data.path")
    if _PATTERNS["parquet"].search(name):
        return _read_parquet(parent, {name: size}, options, scratch)
    return _read_file(parent.copy({name: size}, Limit(options), scratch), name, options, scratch, parent)


def _read_file(
    tree: LocalTree, name: str, options: Data, scratch: Path | None, home: Tree | None = None
) -> Parts | Listing:
    """`home` is where the file was copied from."""
    path, home = tree.root / name, home or tree
    with _named_as_known(tree):
        kind = _sniff(path, options)
        if kind == "parquet":
            return _read_parquet(tree, {name: path.stat().st_size}, options, scratch)
        if kind == "csv" and _lists_pictures(path, options):
            pictures = find_pictures(home, home.sizes())
            if listing := label_tables.list_tables(home, pictures, {name: path}, options):
                return listing
            raise invalid_data(
                f"{path} gives no labels of its own to pictures in or below its folder: put them there, "
                "or give that folder as the path"
            )
        if kind in _OF_ARRAYS:
            return _OF_ARRAYS[kind]([path], path.parent, options)
        unpacked = LocalTree.temporary(f"{tree.location}/{name}", scratch)
        unclear = (archive.unpack_zip if kind == "zip" else archive.unpack_tar)(path, unpacked.root, options)
    return _read_unpacked(unpacked, unclear, options, scratch)


def _lists_pictures(path: Path, options: Data) -> bool:
    is_export = table_files.is_export(path.name) and path.suffix.casefold() != ".txt"
    if not is_export and not table_files.names_pictures(path):
        return False
    spend_plain(path, Limit(options))
    return is_export or not table_files.holds_pixels(path, options)


def _read_unpacked(
    tree: LocalTree, unclear: set[str], options: Data, scratch: Path | None
) -> Parts | Listing:
    """Names that are `unclear` do no harm unless they are those of classes, or a table lists them."""
    try:
        found = _read_tree(tree, tree.sizes(), options, scratch)
    except TrainingError as error:
        if not unclear or "recipe.data.encoding" in error.message:
            raise
        raise TrainingError(error.reason, f"{error.message}. Also, {unclear_names('the archive')}") from None
    if isinstance(found, Listing) and not unclear.isdisjoint(found.labels):
        raise invalid_data(unclear_names(tree.location))
    return found


@contextlib.contextmanager
def _named_as_known(tree: LocalTree) -> Iterator[None]:
    """A temporary folder means nothing to the user."""
    try:
        yield
    except TrainingError as error:
        raise TrainingError(error.reason, error.message.replace(str(tree.root), tree.location)) from None


def _sniff(path: Path, options: Data) -> str:
    """By content, as the name at the end of a URL may be anything."""
    if not path.is_file():
        raise invalid_data(f"{path} is no plain file or folder: give {_KNOWN}")
    with open_plain(path) as stream:
        start = stream.read(512)
    if start.startswith(b"PK\x03\x04"):
        names = zip_members(path)
        if "[Content_Types].xml" in names or "mimetype" in names:
            raise invalid_data(f"{path} is a spreadsheet or document: save it as CSV")
        return "npz" if all(name.endswith(".npy") for name in names) else "zip"
    if start[257:262] == b"ustar":
        return "tar"
    if start.startswith(b"PAR1") or _PATTERNS["parquet"].search(path.name):
        return "parquet"
    if idx_files.is_idx(start):
        raise invalid_data(f"{path} is one IDX file: give the folder or archive with its images and labels")
    if _PATTERNS["csv"].search(path.name) or table.is_text(start, options):
        return "csv"
    raise invalid_data(f"{path} is of no known format: give {_KNOWN}")


def _read_tree(tree: Tree, sizes: Sizes, options: Data, scratch: Path | None) -> Parts | Listing:
    found = {
        kind: {name: size for name, size in sizes.items() if pattern.search(name)}
        for kind, pattern in _PATTERNS.items()
    }
    if options.format in (None, "images"):
        taken = set[str]().union(*found.values())
        found["images"] = find_pictures(tree, {name: sizes[name] for name in sizes if name not in taken})
        tables = found["csv"] | table_files.find_exports(sizes, found["images"])
        if listing := _labelled_by_tables(tree, found, tables, options, scratch):
            say_unused(sizes, found["images"] | tables, "neither pictures nor their labels")
            return listing
    kind = _choose({kind: files for kind, files in found.items() if files}, tree, sizes, options)
    files = found[kind]
    if kind == "images" and not options.format:
        refuse_unread_labels(tree, sizes, files)
    say_unused(sizes, files, "not pictures of a known format" if kind == "images" else f"not {kind} data")
    if kind == "images":
        return list_folders(tree, files, options)
    if kind == "parquet":
        return _read_parquet(tree, files, options, scratch)
    local = _local(tree, files, options, scratch)
    with _named_as_known(local):
        return _OF_ARRAYS[kind]([local.root / name for name in files], local.root, options)


def _choose(found: dict[str, Sizes], tree: Tree, sizes: Sizes, options: Data) -> str:
    kinds = [kind for kind in found if options.format in (None, kind)]
    if len(kinds) > 1 and len(folders_of(found.get("images", ()))) == 1:
        kinds.remove("images")  # illustrations: one folder makes no classes
    if not kinds:
        wanted = f"files of the format {options.format}" if options.format else _KNOWN
        seen = summarise(sizes, 4) or "no files"
        raise invalid_data(f"{tree.location} holds {seen}: give {wanted}, or the path of one archive")
    if len(kinds) > 1:
        fix = f"set recipe.data.format to {' or '.join(kinds)}"
        if kinds == ["csv", "images"]:
            fix += f"; or if {next(iter(found['csv']))} has the pictures' labels, give it their file names"
        raise invalid_data(f"{tree.location} holds data in several formats: {fix}")
    return kinds[0]


def _labelled_by_tables(
    tree: Tree, found: dict[str, Sizes], tables: Sizes, options: Data, scratch: Path | None
) -> Listing | None:
    """`format: images` means the folders of the classes, where there are such.

    Tables that are about the pictures are taken out of `found`, as they are no data of their own.
    """
    pictures = found["images"]
    beside_classes = len(class_folders(pictures)) > 1
    if not (pictures and tables) or (options.format and beside_classes and not options.label_column):
        return None
    local, limit = _local(tree, tables, options, scratch), Limit(options)
    paths = {name: local.root / name for name in tables}
    try:
        with _named_as_known(local):
            for path in paths.values():
                spend_plain(path, limit)
            if not beside_classes and _are_illustrations(found, paths, options):
                paths = {name: paths[name] for name in found["csv"]}
            if listing := label_tables.list_tables(tree, pictures, paths, options):
                return listing
            for name in [name for name in found["csv"] if _is_about_pictures(name, paths[name], options)]:
                del found["csv"][name]
    except TrainingError as error:
        if beside_classes and not options.label_column:
            raise TrainingError(error.reason, f"{error.message}; or {IF_FOLDERS}") from None
        raise
    found["parquet"] = {name: size for name, size in found["parquet"].items() if name not in tables}
    return None


def _are_illustrations(found: dict[str, Sizes], tables: dict[str, Path], options: Data) -> bool:
    """Whether the pictures lie beside data of another format, whose notes may well name them."""
    if options.format:
        return False
    arrays = found["idx"] or found["npz"] or found["parquet"].keys() - tables.keys()
    return bool(arrays) or any(table_files.holds_pixels(tables[name], options) for name in found["csv"])


def _is_about_pictures(name: str, path: Path, options: Data) -> bool:
    is_for_test = label_tables.has_made_up_labels(name) or role_of_name(name) == "test"
    return (is_for_test or table_files.names_pictures(path)) and not table_files.holds_pixels(path, options)


def _read_parquet(tree: Tree, files: Sizes, options: Data, scratch: Path | None) -> Listing:
    from mnist_trainer.data.formats.parquet import list_parquet

    return list_parquet(tree, files, options, scratch)


def _local(tree: Tree, files: Sizes, options: Data, scratch: Path | None) -> LocalTree:
    return tree if isinstance(tree, LocalTree) else tree.copy(files, Limit(options), scratch)
