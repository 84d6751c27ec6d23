"""From recipe.data to a data set. Each kind of source is imported only when it is named."""

import itertools
import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from mnist_api.recipe import Data
from mnist_api.urls import without_secrets
from mnist_trainer.data.dataset import DataSet, Parts, Split, describe_shape, invalid_data
from mnist_trainer.data.idx import FILES
from mnist_trainer.data.mnist import Mnist, find_file, load_mnist

log = logging.getLogger(__name__)
_OWN_SUFFIXES = {".csv", ".npz", ".png", ".jpg", ".jpeg"}


def load_data(options: Data | None, directory: Path | None = None, bases: Sequence[str] = (".",)) -> DataSet:
    """`directory` holds the named data sets. A relative path is looked for in `bases`, in their order."""
    options = options or Data()
    if options.path or options.url or options.factory:
        data = _own(options, bases)
    elif options.name == "fashion-mnist":
        from mnist_trainer.data import fashion

        data = _named(fashion.load_fashion(directory), fashion.CLASS_NAMES, options)
    else:
        if directory and not options.name:
            _refuse_other_images(directory)
        data = _named(load_mnist(directory), tuple("0123456789"), options)
    if options.validation_fraction:
        from mnist_trainer.data.splits import with_validation

        data = with_validation(data, options.validation_fraction)
    if options.to_json().keys() - {"name"} or options.name == "fashion-mnist":
        log.info(describe(data))
    return data


def describe(data: DataSet) -> str:
    from mnist_trainer.data.labels import summarise

    validation = f", {len(data.validation)} validation" if data.validation else ""
    return (
        f"the data has {len(data.train)} training{validation} and {len(data.test)} test images of "
        f"{describe_shape(data.input_shape)}, in {len(data.class_names)} classes "
        f"({summarise(data.class_names)}); fingerprint {data.fingerprint[:12]}"
    )


def locate(path: str, bases: Sequence[str]) -> Path:
    given = Path(path).expanduser() if path.startswith("~/") else Path(path)
    if "://" in path:
        raise invalid_data(
            f"recipe.data.path is {without_secrets(path)}: for a URL, set recipe.data.url and sha256 instead"
        )
    if not bases and not given.is_absolute():
        raise invalid_data(
            f"recipe.data.path {path} is relative, but the run has no claim: set storage.claimName, "
            "or give the absolute path of a volume in podTemplate"
        )
    places = dict.fromkeys([given] if given.is_absolute() else (Path(base, given) for base in bases))
    if found := next((place for place in places if place.exists()), None):
        return found.absolute()
    raise invalid_data(f"there is no {' and no '.join(map(str, places))}: correct recipe.data.path")


def _refuse_other_images(directory: Path) -> None:
    """Whoever points --data at images of their own does not want MNIST fetched into them and learned."""
    if find_file(directory, FILES[0]):
        return
    files = itertools.chain.from_iterable(map(directory.glob, ("*", "*/*", "*/*/*")))
    if found := next((file for file in files if _OWN_SUFFIXES.intersection(file.suffixes)), None):
        raise invalid_data(
            f"--data is MNIST's folder, but {directory} holds {found.name} and no MNIST: to train on its "
            "files pass it as --dataset, or to fetch MNIST into it add --dataset mnist"
        )


def _named(known: Mnist, class_names: tuple[str, ...], source: Data) -> DataSet:
    return DataSet(
        train=Split(known.train_images[:, None], known.train_labels.astype(np.int64)),
        test=Split(known.test_images[:, None], known.test_labels.astype(np.int64)),
        class_names=class_names,
        fingerprint=known.fingerprint,
        source=source,
    )


def read_parts(options: Data, bases: Sequence[str]) -> tuple[Parts, list[str] | None]:
    """The user's own data as it was found, and the names of its labels if it brings any."""
    if options.factory:
        from mnist_trainer.data.factory import read_factory

        return read_factory(options)
    try:
        return _read_files(options, bases), None
    except OSError as error:
        raise invalid_data(
            f"{error.filename or 'the data'} cannot be used ({error.strerror or error}): "
            "check its permissions, and that the disk has room"
        ) from None


def _own(options: Data, bases: Sequence[str]) -> DataSet:
    from mnist_trainer.data.splits import make_data_set

    if options.path:
        options = options.replace(path=str(locate(options.path, bases)))
    parts, class_names = read_parts(options, bases)
    data = make_data_set(parts, options.replace(class_names=options.class_names or class_names))
    return replace(data, source=options)


def _read_files(options: Data, bases: Sequence[str]) -> Parts:
    from mnist_trainer.data.formats.choose import read_path

    if options.path:
        return read_path(locate(options.path, bases), options)
    from mnist_trainer.data.download import download

    return read_path(download(options), options)
