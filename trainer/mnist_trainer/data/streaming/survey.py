"""Looks at picture files before training, to hold them in memory or to stream them."""

import itertools
import logging
import os
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
from PIL import Image

from mnist_api.failure import TrainingError
from mnist_api.reasons import Reason
from mnist_trainer.data.dataset import Labelled, Limit, Needs, Parts, invalid_data
from mnist_trainer.data.idx import Bytes
from mnist_trainer.data.labels import summarise
from mnist_trainer.data.picture import UnreadableError, flatten, is_deep, is_grey, to_array, upright_size
from mnist_trainer.data.pixels import as_decoded, to_images
from mnist_trainer.data.progress import with_progress
from mnist_trainer.data.streaming.crops import Framing
from mnist_trainer.data.streaming.encoded import EncodedSource
from mnist_trainer.data.streaming.pictures import Pictures

log = logging.getLogger(__name__)
_T = TypeVar("_T")
USUAL_SIDE = 224
_SAMPLE = 64
_CHECKED, _CHECK_SECONDS = 1000, 3
_REQUESTS = 16
_TWELVE_BITS = 16  # of 255, if 65535 is taken for white


@dataclass(frozen=True, eq=False)
class Listing:
    source: EncodedSource
    roles: list[str]
    labels: list[str]
    """Like `roles`, one for each row of the source."""
    class_names: list[str] | None = None
    """Of the labels 0, 1 and so on, if the data brings any."""

    def by_role(self) -> dict[str, list[int]]:
        found: dict[str, list[int]] = {}
        for row, role in enumerate(self.roles):
            found.setdefault(role, []).append(row)
        return found


def hold_or_stream(listing: Listing, needs: Needs) -> Parts:
    if not needs.streaming and (form := _common_form(listing.source, needs)):
        parts = _hold(listing, form)
        readable = set(parts["train"].labels)
    else:
        if needs.scratch:
            listing.source.cache_in(needs.scratch)
        parts = _stream(listing)
        readable = _classes_with_a_readable_picture(listing)
    return _without_classes(parts, {listing.labels[row] for row in listing.by_role()["train"]} - readable)


def _classes_with_a_readable_picture(listing: Listing) -> set[str]:
    """In the training split. Unless pictures are skipped, one that is unreadable ends the run anyway."""
    untried: dict[str, list[int]] = {}
    for row in reversed(listing.by_role()["train"]):
        untried.setdefault(listing.labels[row], []).append(row)
    found = set() if listing.source.options.skip_unreadable else set(untried)
    while rows := [rows.pop() for label, rows in untried.items() if rows and label not in found]:
        looks = _each(listing.source, rows, _decode)
        found |= {listing.labels[row] for row, look in looks if not isinstance(look, UnreadableError)}
    return found


def _without_classes(parts: Parts, skipped: set[str]) -> Parts:
    if not skipped:
        return parts
    log.warning("leaving out the classes with no readable training picture: %s", summarise(sorted(skipped)))
    kept = {}
    for role, part in parts.items():
        if rows := [row for row, label in enumerate(part.labels) if label not in skipped]:
            labels = [part.labels[row] for row in rows]
            kept[role] = Labelled(part.images[np.array(rows)], labels, frozenset(skipped))
    if "train" not in kept:
        raise invalid_data("none of the training pictures can be read: mend them")
    return kept


def refuse_unreadable(source: EncodedSource, heartbeat: Callable[[], None] = lambda: None) -> TrainingError:
    """Tries every picture, so that one refusal names all."""
    problems, looks = {}, _each(source, range(len(source)), _decode)
    for row, found in with_progress(looks, "looking for unreadable pictures", len(source)):
        heartbeat()
        if isinstance(found, UnreadableError):
            problems[row] = found
    if not problems:
        problem = f"a picture of {source.tree.location} could be read only at the second try"
        return TrainingError(Reason.STORAGE_FAILED, f"{problem}: check its storage")
    return _refusal(source, problems)


def say_skipped(error: object) -> None:
    log.warning("skipping: %s", str(error).rpartition(": ")[0])


def _refusal(source: EncodedSource, problems: dict[int, UnreadableError]) -> TrainingError:
    fix = "set recipe.data.skipUnreadable to go on without"
    if len(problems) == 1:
        return invalid_data(f"{next(iter(problems.values()))}; or {fix} it")
    for _, problem in sorted(problems.items()):
        log.error("%s", problem)
    return invalid_data(
        f"{len(problems)} pictures of {source.tree.location} cannot be read, and the log says why "
        f"({summarise(map(source.name, sorted(problems)), 8)}): mend or remove them, or {fix} them"
    )


def _each(
    source: EncodedSource, rows: Sequence[int], look: Callable[[Image.Image], _T]
) -> Iterator[tuple[int, _T | UnreadableError]]:
    """In order, and in threads where the pictures are slow enough to gain by them."""

    def attempt(row: int) -> tuple[int, _T | UnreadableError]:
        try:
            with source.open(row) as image:
                return row, look(image)
        except UnreadableError as error:
            return row, error.with_traceback(None)

    threads = _REQUESTS if source.remote else min(os.cpu_count() or 1, 4)
    with ThreadPoolExecutor(threads) as pool:
        slow = source.remote
        for start in range(0, len(rows), 4 * threads):
            begun, chunk = time.monotonic(), rows[start : start + 4 * threads]
            found = list(pool.map(attempt, chunk) if slow else map(attempt, chunk))
            slow = slow or time.monotonic() - begun > 0.001 * len(chunk)
            yield from found


def _form(image: Image.Image) -> Framing:
    return Framing(1 if is_grey(image) else 3, *upright_size(image))


def _decode(image: Image.Image) -> None:
    image.draft(None, (1, 1))
    image.getexif()
    image.load()


def _common_form(source: EncodedSource, needs: Needs) -> Framing | None:
    """Reads the headers for a form that holds every picture. None if they differ in size or are too large."""
    options, limit = source.options, Limit(source.options)
    channels, size = 1, options.image_size and tuple(options.image_size)
    for _, form in with_progress(_each(source, range(len(source)), _form), "measuring the pictures"):
        if isinstance(form, UnreadableError):
            continue
        channels, size = max(channels, form.channels), size or form.shape[1:]
        total = len(source) * channels * size[0] * size[1]
        if size != form.shape[1:] and not options.image_size:
            return None
        if options.size_limit:
            limit.check(total, source.tree.location)
        if total > limit.left or max(size) > (needs.largest_side or max(size)):
            return None
    if not size:
        raise refuse_unreadable(source)
    return Framing(channels, *size)


def _readable(source: EncodedSource, form: Framing) -> Iterator[tuple[int, Bytes]]:
    """Decodes the pictures in order. At the end it refuses or names those that it could not read."""

    def decode(image: Image.Image) -> tuple[bool, Bytes]:
        return is_deep(image), to_array(image, channels=form.channels, size=form.shape[1:], white=white)

    white, problems, levels = source.options.pixel_max, {}, []
    rows = range(len(source))
    for row, found in with_progress(_each(source, rows, decode), "reading the pictures", len(rows)):
        if isinstance(found, UnreadableError):
            problems[row] = found
            continue
        deep, image = found
        if deep:
            levels.append(int(image.max()))
        yield row, image
    if problems and not source.options.skip_unreadable:
        raise _refusal(source, problems)
    for problem in problems.values():
        say_skipped(problem)
    _check_depth(source, levels)


def _hold(listing: Listing, form: Framing) -> Parts:
    arrays = {role: np.empty((len(rows), *form.shape), np.uint8) for role, rows in listing.by_role().items()}
    labels: dict[str, list[str]] = {role: [] for role in arrays}
    for row, image in _readable(listing.source, form):
        role = listing.roles[row]
        arrays[role][len(labels[role])] = image
        labels[role].append(listing.labels[row])
    arrays = {role: array[: len(labels[role])] for role, array in arrays.items()}
    # Editors save grey pictures as RGB, and the data should not depend on that.
    grey = all((image == image[:1]).all() for array in arrays.values() for image in array)
    options, planes = as_decoded(listing.source.options), slice(1 if grey else None)
    return {
        role: Labelled(to_images(arrays.pop(role)[:, planes], options, f"the {role} split"), texts)
        for role, texts in labels.items()
    }


def _check_depth(source: EncodedSource, levels: list[int]) -> None:
    """`levels` has the brightest pixel of each picture with more than 8 bits."""
    if levels and max(levels) <= _TWELVE_BITS and not source.options.pixel_max:
        raise invalid_data(
            f"the pictures of {source.tree.location} have more than 8 bits, but use so few of them that they "
            "would be black: set recipe.data.pixelMax to the value of white, such as 4095 for 12 bits"
        )


def _stream(listing: Listing) -> Parts:
    source, options = listing.source, listing.source.options
    order = np.random.RandomState(0).permutation(len(source))  # the same on every worker

    def measure(image: Image.Image) -> tuple[tuple[int, int], int | None]:
        size, deep = upright_size(image), is_deep(image)
        return size, int(np.array(flatten(image, options.pixel_max)).max()) if deep else None

    looks = (found for _, found in _each(source, order.tolist(), measure))
    readable = (each for each in looks if not isinstance(each, UnreadableError))
    sample = list(itertools.islice(readable, _SAMPLE))
    if not sample or not (options.skip_unreadable or _seem_readable(source, order[:_CHECKED].tolist())):
        raise refuse_unreadable(source)
    _check_depth(source, [brightest for _, brightest in sample if brightest is not None])
    height, width = options.image_size or _natural_size([size for size, _ in sample])
    framing = Framing(channels=3, height=height, width=width)
    return {
        role: Labelled(Pictures(source, np.array(rows), framing), [listing.labels[row] for row in rows])
        for role, rows in listing.by_role().items()
    }


def _seem_readable(source: EncodedSource, rows: list[int]) -> bool:
    """As many as a moment allows. Training finds the others."""
    deadline = time.monotonic() + _CHECK_SECONDS
    in_time = itertools.takewhile(lambda _: time.monotonic() < deadline, _each(source, rows, _decode))
    return not any(isinstance(found, UnreadableError) for _, found in in_time)


def _natural_size(sizes: list[tuple[int, int]]) -> tuple[int, int]:
    if len(set(sizes)) == 1 and max(sizes[0]) <= USUAL_SIDE:
        return sizes[0]
    side = min(USUAL_SIDE, statistics.median_low(map(min, sizes)))
    return side, side
