"""From recipe.data to a data set. Each kind of source is imported only when it is named."""

import itertools
import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from mnist_api.recipe import Data
from mnist_api.urls import without_secrets
from mnist_store import resolve
from mnist_store.location import is_served
from mnist_trainer.data.dataset import DataSet, Needs, Parts, describe_shape, invalid_data
from mnist_trainer.data.download import download
from mnist_trainer.data.idx import FILES
from mnist_trainer.data.labels import summarise
from mnist_trainer.data.mnist import find_file, load_mnist
from mnist_trainer.data.splits import make_data_set, with_validation

log = logging.getLogger(__name__)
_VALIDATION_FRACTION = 0.1
_OWN_SUFFIXES = {".csv", ".npz", ".png", ".jpg", ".jpeg"}


def load_data(
    options: Data | None,
    directory: Path | None = None,
    bases: Sequence[str] = (".",),
    needs: Needs | None = None,
) -> DataSet:
    """`directory` holds the named data sets. A relative path is looked for in `bases`, in their order."""
    options, needs = options or Data(), needs or Needs()
    if options.path or options.url or options.factory:
        data = _own(options, bases, needs)
    else:
        data = _named(options, directory)
    if needs.validation and not data.validation and not options.validation_fraction:
        options = options.replace(validation_fraction=_VALIDATION_FRACTION)
        data = replace(data, source=data.source.replace(validation_fraction=_VALIDATION_FRACTION))
    if options.validation_fraction:
        data = with_validation(data, options.validation_fraction)
    if options.to_json().keys() - {"name"} or options.name == "fashion-mnist":
        log.info(describe(data))
    return data


def describe(data: DataSet) -> str:
    validation = f", {len(data.validation)} validation" if data.validation else ""
    images = "pictures, streamed" if data.streamed else f"images of {describe_shape(data.input_shape)}"
    sizes = f"{len(data.train)} training{validation} and {len(data.test)} test"
    classes = f"{len(data.class_names)} classes ({summarise(data.class_names)})"
    return f"the data has {sizes} {images}, in {classes}; fingerprint {data.fingerprint[:12]}"


def find_location(path: str, bases: Sequence[str], field: str = "recipe.data.path") -> str:
    """An absolute path that exists or is on a served claim, or an s3:// URL."""
    given = Path(path).expanduser() if path.startswith("~/") else Path(path)
    if path.startswith("s3://") or is_served(path):
        return path
    if "://" in path:
        fix = "set recipe.data.url and sha256 instead" if "data" in field else "download it first"
        raise invalid_data(f"{field} is {without_secrets(path)}: for a URL, {fix}")
    if not bases and not given.is_absolute():
        raise invalid_data(
            f"{field} {path} is relative, but the run has no storage: set storage.claimName, "
            "or give the absolute path of a volume in podTemplate"
        )
    if not given.is_absolute() and (bases[0].startswith("s3://") or is_served(bases[0])):
        return resolve(bases[0], path)
    places = dict.fromkeys([given] if given.is_absolute() else (Path(base, given) for base in bases))
    if found := next((place for place in places if place.exists()), None):
        return str(found.absolute())
    raise invalid_data(f"there is no {' and no '.join(map(str, places))}: correct {field}")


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


def _named(options: Data, directory: Path | None) -> DataSet:
    if directory and not options.name:
        _refuse_other_images(directory)
    name = options.name or "mnist"
    # For the others `directory` is only read: in a pod it is a part of the image, which may lack them.
    return replace(load_mnist(directory, name, fill=name == "mnist"), source=options)


def read_parts(options: Data, bases: Sequence[str], needs: Needs) -> tuple[Parts, list[str] | None]:
    """The user's own data as it was found, and the names of its labels if it brings any."""
    if options.factory:
        from mnist_trainer.data.factory import read_factory

        return read_factory(options)
    from mnist_trainer.data.formats.choose import read_location
    from mnist_trainer.data.streaming.survey import Listing, hold_or_stream

    try:
        location = find_location(options.path, bases) if options.path else str(download(options))
        found = read_location(location, options, needs.scratch)
        if isinstance(found, Listing):
            return hold_or_stream(found, needs), found.class_names
        return found, None
    except OSError as error:
        raise invalid_data(
            f"{error.filename or 'the data'} cannot be used ({error.strerror or error}): "
            "check its permissions, and that the disk has room"
        ) from None


def _own(options: Data, bases: Sequence[str], needs: Needs) -> DataSet:
    if options.path:
        options = options.replace(path=find_location(options.path, bases))
    parts, class_names = read_parts(options, bases, needs)
    data = make_data_set(parts, options.replace(class_names=options.class_names or class_names))
    if options.image_size not in (None, list(data.input_shape[1:])) and not (needs.streaming or needs.scales):
        raise invalid_data(
            f"the data has images of {list(data.input_shape[1:])}, but recipe.data.imageSize is "
            f"{options.image_size}: remove it, as arrays are scaled only for a timm or pretrained model"
        )
    return replace(data, source=options)
