"""Numbers of any type and layout, to bytes of shape [N, channels, height, width]."""

import logging
import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mnist_api.recipe import Data
from mnist_trainer.data.dataset import invalid_data
from mnist_trainer.data.idx import Bytes

log = logging.getLogger(__name__)
_CHUNK_VALUES = 1 << 22
_USUAL_CHANNELS = 4
_DIM = 64


class Pixels:
    """Collects images chunk by chunk, so that wide numbers never lie in memory all at once."""

    def __init__(self, count: int, options: Data, source: object) -> None:
        """`count` may be more than will come: pages that are never written cost nothing."""
        self._count, self._options, self._source = count, options, source
        self._images: Bytes | None = None
        self._filled = 0
        self._fractions: list[slice] = []
        self._brightest = 0.0

    def add(self, values: NDArray[Any]) -> None:
        if values.dtype.kind not in "buif":
            raise invalid_data(f"{self._source} holds {values.dtype.name} as pixels: store numbers")
        values = _channels_first(values, self._options, self._source)
        if self._images is None:
            self._images = np.empty((self._count, *values.shape[1:]), np.uint8)
        step = max(1, _CHUNK_VALUES // math.prod(values.shape[1:]))
        for start in range(0, len(values), step):
            chunk = values[start : start + step]
            rows = slice(self._filled, self._filled + len(chunk))
            white = self._white(chunk, rows)
            exact = white == 255 and chunk.dtype.kind != "f"
            self._images[rows] = chunk if exact else np.rint(chunk.astype(np.float32) * (255 / white))
            self._filled = rows.stop

    def finish(self) -> Bytes:
        if self._images is None or not self._filled:
            raise invalid_data(f"{self._source} holds no images: give it some")
        if self._brightest > 1:  # those chunks were merely dark
            for rows in self._fractions:
                self._images[rows] = self._images[rows] > 127
        elif self._fractions:
            log.info("no pixel of %s is above 1, so 1 is taken for white", self._source)
        if 1 < self._brightest < _DIM and not self._options.pixel_max:
            doubt = f"the brightest pixel of {self._source} is {self._brightest:g}"
            if not self._brightest.is_integer():  # rounding might well leave the images black
                raise invalid_data(f"{doubt}, so white is neither 1 nor 255: set recipe.data.pixelMax")
            log.warning("%s of 255: if that is white, set recipe.data.pixelMax to it", doubt)
        return self._images[: self._filled]

    def _white(self, chunk: NDArray[Any], rows: slice) -> float:
        stated = self._options.pixel_max
        low, high = float(chunk.min()), float(chunk.max())
        if not 0 <= low <= high <= (stated or 255):
            raise invalid_data(f"{self._source} {out_of_range(high if low >= 0 else low, self._options)}")
        self._brightest = max(self._brightest, high)
        if stated or self._brightest > 1:
            return stated or 255
        self._fractions.append(rows)
        return 1


def out_of_range(value: float, options: Data) -> str:
    fix = "set recipe.data.pixelMax to the value of white"
    if not 0 <= value < math.inf:
        fix = "give plain pixels, not normalised ones"
    return f"has the pixel value {value:g}, outside 0 to {options.pixel_max or 255:g}: {fix}"


def as_decoded(options: Data) -> Data:
    """For pictures that Pillow has read, which have been laid out and scaled to bytes."""
    return options.replace(channels="first", pixel_max=options.pixel_max and 255)


def to_images(values: NDArray[Any], options: Data, source: object) -> Bytes:
    pixels = Pixels(len(values) if values.ndim else 0, options, source)
    pixels.add(values)
    return pixels.finish()


def _channels_first(values: NDArray[Any], options: Data, source: object) -> NDArray[Any]:
    if not 2 <= values.ndim <= 4 or not values.size:
        raise invalid_data(
            f"{source} has the shape {list(values.shape)}, which holds no images: "
            "store [images, height, width], with or without channels"
        )
    if values.ndim == 2:
        values = values.reshape(len(values), *_fold(values.shape[1], options, source))
    if values.ndim == 3:
        values = values[:, None]
    elif (options.channels or _channel_side(values.shape[1:], options, source)) == "last":
        values = values.transpose(0, 3, 1, 2)
    return values


def _fold(length: int, options: Data, source: object) -> tuple[int, ...]:
    side = math.isqrt(length // 3 if math.isqrt(length) ** 2 != length else length)
    height, width = options.image_size or (side, side)
    channels, rest = divmod(length, height * width)
    if rest or not (options.image_size or channels in (1, 3)):
        wanted = f"images of {height}x{width}" if options.image_size else "square image"
        raise invalid_data(
            f"{source} has {length} pixels in a row, which make no {wanted}: "
            "set recipe.data.imageSize to [height, width], or remove the columns that are not pixels"
        )
    if channels == 1:
        return height, width
    if options.channels is None:
        raise invalid_data(
            f"{source} has rows of {height}x{width} pixels with {channels} channels in an unknown order: set "
            "recipe.data.channels to first (plane by plane) or last (pixel by pixel)"
        )
    return (channels, height, width) if options.channels == "first" else (height, width, channels)


def _channel_side(shape: tuple[int, ...], options: Data, source: object) -> str:
    first, middle, last = shape
    clues = (
        ([middle, last] == options.image_size, [first, middle] == options.image_size),
        (first <= _USUAL_CHANNELS, last <= _USUAL_CHANNELS),
        (middle == last, first == middle),
    )
    for for_first, for_last in clues:
        if for_first != for_last:
            return "first" if for_first else "last"
    raise invalid_data(
        f"{source} has images of shape {list(shape)}, whose channels may come first or last: "
        "set recipe.data.channels"
    )
