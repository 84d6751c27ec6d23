"""NumPy archives with the keys of Keras (x_train, y_train, x_test, y_test) or ones like them."""

import tokenize
import zipfile
from math import prod
from pathlib import Path
from typing import Any

from numpy.lib import format as npy
from numpy.typing import NDArray

from mnist_api.recipe import Data
from mnist_trainer.data.dataset import Labelled, Limit, Parts, invalid_data
from mnist_trainer.data.formats.roles import files_by_role, role_of, words
from mnist_trainer.data.formats.streams import refusing_damage, zip_members
from mnist_trainer.data.labels import array_labels, summarise
from mnist_trainer.data.pixels import to_images

_LABEL_WORDS = {"y", "label", "labels", "target", "targets"}
_IMAGE_WORDS = {"x", "image", "images", "img", "imgs", "data", "inputs", "features"}
_UNNAMED = ["arr_0.npy", "arr_1.npy"]
_Array = tuple[Path, str]
_NOT_AN_ARRAY = (ValueError, SyntaxError, tokenize.TokenError)


def read_npz(paths: list[Path], root: Path, options: Data) -> Parts:
    limit = Limit(options)
    found = _in_files_of_their_own(paths, root) or _in_pairs(paths, root)
    if "train" not in found:
        raise invalid_data(f"{paths[0]} holds no training split: add x_train and y_train")
    for path, member in (each for pair in found.values() for each in pair):
        limit.spend(_size(path, member), path)
    parts = {}
    for role, (images, labels) in found.items():
        pixels = to_images(_array(*images), options, _name(*images))
        parts[role] = Labelled(pixels, array_labels(_array(*labels), len(pixels), _name(*labels), options))
    return parts


def _in_files_of_their_own(paths: list[Path], root: Path) -> dict[str, tuple[_Array, _Array]]:
    """As Kuzushiji-MNIST comes: train-imgs.npz beside train-labels.npz, each with one array."""
    members = {path: zip_members(path) for path in paths}
    labels = [path for path in paths if _LABEL_WORDS.intersection(words(path.name))]
    if any(len(each) != 1 for each in members.values()) or 2 * len(labels) != len(paths):
        return {}
    of_images = files_by_role([path for path in paths if path not in labels], root)
    of_labels = files_by_role(labels, root)
    if of_images.keys() != of_labels.keys():
        return {}
    arrays = {path: (path, names[0]) for path, names in members.items()}
    return {role: (arrays[of_images[role]], arrays[of_labels[role]]) for role in of_images}


def _in_pairs(paths: list[Path], root: Path) -> dict[str, tuple[_Array, _Array]]:
    found: dict[str, tuple[_Array, _Array]] = {}
    for file_role, path in files_by_role(paths, root).items():
        for role, (images, labels) in _pairs(zip_members(path), file_role, path).items():
            if role in found:
                raise invalid_data(f"{found[role][0][0]} and {path} both hold a {role} split: give one")
            found[role] = (path, images), (path, labels)
    return found


def _name(path: Path, member: str) -> str:
    return f"{member.removesuffix('.npy')} of {path}"


def _pairs(members: list[str], file_role: str, path: Path) -> dict[str, tuple[str, str]]:
    if members == _UNNAMED:
        return {file_role: (members[0], members[1])}
    found: dict[str, tuple[list[str], list[str]]] = {}
    for member in members:
        said = set(words(member))
        if said & (_LABEL_WORDS | _IMAGE_WORDS) and "names" not in said:
            images, labels = found.setdefault(role_of(member) or file_role, ([], []))
            (labels if said & _LABEL_WORDS else images).append(member)
    if not found or any(len(names) != 1 for pair in found.values() for names in pair):
        keys = summarise(member.removesuffix(".npy") for member in members)
        raise invalid_data(
            f"{path} has the keys {keys}: name them x_train and y_train, and maybe x_test and y_test"
        )
    return {role: (images[0], labels[0]) for role, (images, labels) in found.items()}


def _size(path: Path, member: str) -> int:
    """From the array's header, which is what NumPy would allocate by."""
    with refusing_damage(path), zipfile.ZipFile(path) as archive, archive.open(member) as stream:
        try:
            old = npy.read_magic(stream) == (1, 0)
            shape, _, dtype = (npy.read_array_header_1_0 if old else npy.read_array_header_2_0)(stream)
        except _NOT_AN_ARRAY:
            raise invalid_data(f"{_name(path, member)} is no array: save it with numpy.savez") from None
    if dtype.hasobject:
        raise invalid_data(
            f"{_name(path, member)} holds Python objects, which could run code: save numbers or plain strings"
        )
    return abs(prod(shape)) * dtype.itemsize


def _array(path: Path, member: str) -> NDArray[Any]:
    with refusing_damage(path), zipfile.ZipFile(path) as archive, archive.open(member) as stream:
        try:
            return npy.read_array(stream, allow_pickle=False)
        except _NOT_AN_ARRAY as error:
            raise invalid_data(f"{_name(path, member)} is damaged ({error}): save it again") from None
