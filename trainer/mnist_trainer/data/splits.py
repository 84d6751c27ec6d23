"""Makes a data set from what a reader found, holding out the splits that it lacks."""

import hashlib
import json
import logging
from dataclasses import replace

import numpy as np

from mnist_api.recipe import Data
from mnist_trainer.data.dataset import DataSet, Parts, Split, describe_shape, invalid_data
from mnist_trainer.data.labels import find_classes
from mnist_trainer.data.streaming.pictures import Pictures

log = logging.getLogger(__name__)
_TEST_FRACTION = 0.1


def make_data_set(parts: Parts, options: Data) -> DataSet:
    """Empties `parts`, so that the images of a split that is divided are not held twice for long."""
    class_names, class_of = find_classes(parts, options.class_names)
    splits = {
        role: Split(part.images, np.array([class_of[label] for label in part.labels], np.int64))
        for role, part in parts.items()
    }
    parts.clear()
    shape = splits["train"].images.shape[1:]
    for role, split in splits.items():
        if split.images.shape[1:] != shape:
            raise invalid_data(
                f"the {role} images have {describe_shape(split.images.shape[1:])}, "
                f"but the training images {describe_shape(shape)}: make them alike"
            )
    for role, fraction in (("test", options.test_fraction), ("validation", options.validation_fraction)):
        if fraction and role in splits:
            raise invalid_data(f"the data has a {role} split of its own: remove recipe.data.{role}Fraction")
    if "test" not in splits:
        fraction = options.test_fraction or _TEST_FRACTION
        splits["train"], splits["test"] = _hold_out(splits["train"], fraction, "test")
    return DataSet(**splits, class_names=class_names, fingerprint=_fingerprint(splits), source=options)


def with_validation(data: DataSet, fraction: float) -> DataSet:
    train, validation = _hold_out(data.train, fraction, "validation")
    fingerprint = hashlib.sha256(f"{data.fingerprint} validation {fraction!r}".encode()).hexdigest()
    return replace(data, train=train, validation=validation, fingerprint=fingerprint)


def _hold_out(whole: Split, fraction: float, role: str) -> tuple[Split, Split]:
    """The same share of each class. Not by the recipe's seed, so that runs are scored on the same images."""
    held = np.zeros(len(whole), bool)
    by_class = np.split(np.argsort(whole.labels, kind="stable"), np.cumsum(np.bincount(whole.labels))[:-1])
    generator = np.random.RandomState(0)  # whose stream NumPy promises never to change
    for members in by_class:
        count = min(max(1, round(len(members) * fraction)), len(members) - 1)
        held[generator.permutation(members)[:count]] = True
    if not held.any():
        raise invalid_data(
            f"no class has two images, so none can be held out as a {role} split: "
            "add images, or check which column holds the labels"
        )
    log.info(
        f"the data has no {role} split, so {held.sum()} of its {len(whole)} training images are held out "
        f"as one (recipe.data.{role}Fraction is {fraction:g})"
    )
    return Split(whole.images[~held], whole.labels[~held]), Split(whole.images[held], whole.labels[held])


def _fingerprint(splits: dict[str, Split]) -> str:
    digest = hashlib.sha256()
    for role, split in sorted(splits.items()):
        digest.update(json.dumps([role, split.images.shape]).encode())
        images = split.images
        for piece in images.source.identity(images.rows) if isinstance(images, Pictures) else [images.data]:
            digest.update(piece)
        digest.update(split.labels.astype("<i8").tobytes())
    return digest.hexdigest()
