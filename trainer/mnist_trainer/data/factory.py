"""Reads the torch Datasets of a user's factory into arrays, and random training images again each time."""

import itertools
import logging
from collections.abc import Iterator, Mapping, Sized
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch.utils.data import IterableDataset

from mnist_api.reasons import Reason
from mnist_api.recipe import Data
from mnist_runtime.seeds import seed_host
from mnist_trainer.data.dataset import Labelled, Limit, Parts, invalid_data
from mnist_trainer.data.formats.roles import role_of
from mnist_trainer.data.idx import Bytes
from mnist_trainer.data.labels import label_texts
from mnist_trainer.data.picture import is_grey, refusing_unreadable, to_array
from mnist_trainer.data.pixels import Pixels, as_decoded, to_images
from mnist_trainer.data.progress import with_progress
from mnist_trainer.data.streaming.pictures import ArraySource, Pictures
from mnist_trainer.user_code import call_factory, import_factory, naming_missing_packages

log = logging.getLogger(__name__)
_TRIES = 64


def read_factory(options: Data) -> tuple[Parts, list[str] | None]:
    """With the names of the classes, if the training set has them as `classes`, as torchvision's do."""
    assert options.factory
    field = "recipe.data.factory"
    import_factory(options.factory, field)  # before the seeding, as its module may seed or draw too
    # Every worker and every start must get the same images, from random_split and random transforms too.
    seed_host(0)
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # the ranks are forked from this process, and a thread pool would hang them
    try:
        returned = call_factory(options.factory, field, options.factory_args or {}, Reason.INVALID_DATA)
        with naming_missing_packages(options.factory):
            sets, limit = _by_role(returned, options.factory), Limit(options)
            parts = {
                role: _read(each, options, limit, f"the {role} set of {options.factory}")
                for role, each in sets.items()
            }
        parts["train"] = _redrawn_if_random(sets, parts["train"], options)
    finally:
        torch.set_num_threads(threads)
    return parts, _class_names(sets["train"], parts["train"])


class _Redrawn(ArraySource):
    """The first reading serves for the fingerprint, and for the images that are held out."""

    def __init__(self, images: Bytes, data_set: Any, options: Data) -> None:
        super().__init__(images)
        self._data_set, self._options = data_set, options
        first = _image(_pair(data_set[0], "item 0")[0], options)
        self._white = options.pixel_max or (1 if first.dtype.kind == "f" and first.max() <= 1 else 255)

    def image(self, row: int, seed: int | None) -> Bytes:
        if seed is None:
            return super().image(row, seed)
        seed_host(seed)
        where = f"item {row} of {self._options.factory}"
        image, _ = _pair(self._data_set[row], where)
        options = _laid_out(image, self._options.replace(pixel_max=self._white))
        drawn: Bytes = to_images(_image(image, self._options)[None], options, where)[0]
        return drawn


def _redrawn_if_random(sets: dict[str, Any], part: Labelled, options: Data) -> Labelled:
    def draw(row: int, seed: int) -> tuple[NDArray[Any], str]:
        seed_host(seed)
        image, label = _pair(sets["train"][row], f"item {row}")
        return _image(image, options), _label(label, f"item {row}")

    name, count = options.factory, len(part.labels)
    if isinstance(sets["train"], IterableDataset):
        log.info("%s gives an IterableDataset, which is read once: its random transforms do not vary", name)
        return part
    draws = [
        (turn % count, draw(turn % count, turn), draw(turn % count, turn + _TRIES)) for turn in range(_TRIES)
    ]
    if all(np.array_equal(one[0], other[0]) for _, one, other in draws):
        return part
    if any(one[1] != part.labels[row] for row, one, _ in draws):
        log.warning("%s gives other labels at each reading, so its first reading serves for all epochs", name)
        return part
    log.info("the training images of %s are random, so they are drawn anew in each epoch", name)
    if "test" not in sets:
        log.warning(
            "its test images are held out from one such draw: return a test set without the transforms"
        )
    assert not isinstance(part.images, Pictures)
    return Labelled(Pictures.of_array(_Redrawn(part.images, sets["train"], options)), part.labels)


def _pair(item: Any, where: str) -> tuple[Any, Any]:
    if isinstance(item, Mapping) and {"image", "label"} <= item.keys():
        return item["image"], item["label"]
    if not isinstance(item, tuple | list) or len(item) != 2:
        raise invalid_data(f"{where} is no pair: give (image, label)")
    return item[0], item[1]


def _laid_out(image: Any, options: Data) -> Data:
    return as_decoded(options) if isinstance(image, Image.Image) else options


def _by_role(returned: Any, name: str) -> dict[str, Any]:
    sets: dict[Any, Any] = {"train": returned}
    if isinstance(returned, Mapping):
        sets = {role_of(str(key)): each for key, each in returned.items()}
        sets = sets if len(sets) == len(returned) else {}
    elif isinstance(returned, tuple | list) and len(returned) <= 3:
        sets = dict(zip(("train", "test"), returned, strict=True)) if len(returned) == 2 else {}
    if "train" not in sets or None in sets or not all(map(_is_data_set, sets.values())):
        raise invalid_data(
            f"{name} returned a {type(returned).__name__} that cannot be used: return a Dataset with a "
            "length, a pair (train, test), or a dict of them with the keys train, test and validation"
        )
    return sets


def _is_data_set(value: object) -> bool:
    indexed = hasattr(value, "__getitem__") and not isinstance(value, str | torch.Tensor | np.ndarray)
    return isinstance(value, Sized) and (indexed or isinstance(value, IterableDataset))


def _items(data_set: Any) -> Iterator[Any]:
    if isinstance(data_set, IterableDataset):
        return itertools.islice(data_set, len(data_set))  # type: ignore[arg-type]
    return (data_set[index] for index in range(len(data_set)))


def _read(data_set: Any, options: Data, limit: Limit, source: str) -> Labelled:
    pixels: Pixels | None = None
    labels: list[str] = []
    shape: tuple[int, ...] = ()
    for index, given in enumerate(with_progress(_items(data_set), f"reading {source}", len(data_set))):
        item = _pair(given, where := f"item {index} of {source}")
        image = _image(item[0], options)
        if pixels is None:
            shape = image.shape
            limit.spend(len(data_set) * image.size, source)
            pixels = Pixels(len(data_set), _laid_out(item[0], options), source)
        if image.shape != shape:
            raise invalid_data(
                f"{where} has the shape {list(image.shape)}, but item 0 has {list(shape)}: "
                "give all images one size and mode"
            )
        pixels.add(image[None])
        labels.append(_label(item[1], where))
    if pixels is None:
        raise invalid_data(f"{source} is empty: give it images, or leave it out")
    return Labelled(pixels.finish(), labels)


def _image(image: Any, options: Data) -> NDArray[Any]:
    if isinstance(image, Image.Image):
        with refusing_unreadable(f"a picture of {options.factory}"):
            channels = 1 if is_grey(image) else 3
            return to_array(image, channels=channels, size=options.image_size, white=options.pixel_max)
    if isinstance(image, torch.Tensor):
        image = image.detach().cpu()
        return np.asarray((image.float() if image.is_floating_point() else image).numpy())
    return np.asarray(image)


def _label(label: Any, where: str) -> str:
    values = np.asarray(label.tolist() if isinstance(label, torch.Tensor) else label)
    if values.size != 1:
        raise invalid_data(f"{where} has {values.size} values as its label: give one number or name")
    return label_texts([values.item()], where, Data())[0]


def _class_names(data_set: Any, part: Labelled) -> list[str] | None:
    while not hasattr(data_set, "classes") and hasattr(data_set, "dataset"):  # as in a Subset
        data_set = data_set.dataset
    classes = getattr(data_set, "classes", None)
    names = [str(name) for name in classes] if isinstance(classes, list | tuple) else []
    fitting = all(label.isdecimal() and int(label) < len(names) for label in set(part.labels))
    return names if fitting and len(set(names)) == len(names) else None
