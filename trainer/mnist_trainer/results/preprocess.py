"""Makes a scan, photograph or drawing look like the training images."""

import functools
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from mnist_trainer.data.dataset import invalid_data
from mnist_trainer.data.idx import Bytes
from mnist_trainer.data.picture import flatten, open_picture, to_array
from mnist_trainer.data.streaming.crops import centre_box
from mnist_trainer.data.streaming.encoded import crop_picture
from mnist_trainer.data.streaming.pictures import scale
from mnist_trainer.results.card import Card
from mnist_trainer.results.image_stats import (
    Grey,
    ImageStats,
    border,
    bounding_box,
    centre_of_mass,
    stroke_width,
)

_WORKING_SIDE = 560
_LEAST_CONTRAST = 24
_GRAIN = 0.2  # of the strongest ink: what is fainter is the paper's texture
_THICKEST_LINE = 0.15  # of the image's side: what is thicker is an object, and not drawn with a pen


@dataclass(frozen=True, eq=False)
class Fitted:
    image: Bytes
    steps: list[str]
    """What was done to it, for the user to see."""


def fit_picture(path: Path, card: Card, *, as_is: bool = False) -> Fitted:
    (channels, height, width), look, framing = card.input_shape, card.look, card.framing
    white = card.data.pixel_max if card.streamed or (card.data.pixel_max or 0) > 255 else None
    if channels not in (1, 3):
        raise invalid_data(f"the model takes {channels} channels, which no picture has: use evaluate --on")
    with open_picture(path) as opened:
        if framing and (as_is or look.polarity == "none"):
            steps = [] if framing.centre == 1 and opened.size == (width, height) else ["cropped", "scaled"]
            part = crop_picture(opened, functools.partial(centre_box, framing=framing), framing, white)
            return Fitted(scale(part, framing).transpose(2, 0, 1).copy(), steps)
        picture = flatten(opened, white).convert("RGB")
    if as_is or look.polarity == "none":
        steps = [] if picture.size == (width, height) else ["scaled"]
        return Fitted(to_array(picture, channels=channels, size=(height, width)), steps)
    return _fit_subject(picture, card.input_shape, look, path)


def _fit_subject(picture: Image.Image, shape: tuple[int, ...], look: ImageStats, path: Path) -> Fitted:
    """Lifts the subject from its background, and gives it the polarity and the place that `look` has."""
    channels, height, width = shape
    sized = picture.size == (width, height)
    side = max(_WORKING_SIDE, 2 * height, 2 * width)
    picture.thumbnail((side, side))
    pixels = to_array(picture, channels=channels).astype(np.float32)
    grey: Grey = pixels.mean(0)
    if np.ptp(grey) < _LEAST_CONTRAST:
        raise invalid_data(f"{path} is blank: give a picture with a subject, or pass --as-is")
    shade, dark_ground = float(np.median(border(grey))), look.polarity == "light-on-dark"
    dark_ink = shade - grey.min() > grey.max() - shade
    if sized and abs(shade - look.background) <= _LEAST_CONTRAST:
        return Fitted(pixels.astype(np.uint8), [])
    if sized and abs(255 - shade - look.background) <= _LEAST_CONTRAST:
        return Fitted(255 - pixels.astype(np.uint8), ["inverted"])
    ink = _ink(np.stack([plane - _paper(plane) for plane in pixels]) * (-1 if dark_ink else 1), path)
    steps = ["inverted"] if dark_ink == dark_ground else []
    if look.centring == "none":
        ink, steps = _resize(ink, height, width), steps if sized else [*steps, "scaled"]
    else:
        ink, steps = _place(ink, height, width, look), [*steps, "cropped", "centred"]
    full = 255 if dark_ground else 0
    return Fitted(np.rint(look.background + ink * (full - look.background)).astype(np.uint8), steps)


def _paper(plane: Grey) -> Grey:
    """The background under uneven light: a slope through the border, less where the subject touches it."""
    places: list[Grey] = list(np.indices(plane.shape, np.float32))
    y, x = places
    terms = np.stack([border(each) for each in (np.ones_like(plane), x, y)], axis=1)
    edge = border(plane)
    misfit = abs(edge - np.median(edge))
    for _ in range(3):
        clear = misfit <= np.quantile(misfit, 0.6)
        slope = np.linalg.lstsq(terms[clear], edge[clear], rcond=None)[0]
        misfit = abs(edge - terms @ slope)
    return np.asarray(slope[0] + slope[1] * x + slope[2] * y, np.float32)


def _ink(contrast: NDArray[Any], path: Path) -> Grey:
    """From 0 for the background to 1 for the subject at its strongest."""
    strength = contrast.mean(0)
    if strength.max() < _LEAST_CONTRAST:
        raise invalid_data(f"{path} is blank: give a picture with a subject, or pass --as-is")
    strongest = np.quantile(strength[strength > strength.max() / 3], 0.9)
    grain = min(_GRAIN * strongest, max(8, 5 * np.median(abs(border(strength)))))
    return np.asarray(np.where(strength > grain, contrast / strongest, 0).clip(0, 1), np.float32)


def _place(ink: Grey, height: int, width: int, look: ImageStats) -> Grey:
    left, top, right, bottom = bounding_box(_without_specks(ink.mean(0) > _GRAIN))
    ink = ink[:, top:bottom, left:right]
    if 0 < look.stroke < _THICKEST_LINE * max(height, width):
        ink = _thicken(ink, height, width, look)
    factor, (_, tall, wide) = _scale(ink, height, width, look), ink.shape
    x, y = centre_of_mass(ink.mean(0)) if look.centring == "mass" else (wide / 2, tall / 2)
    # The frame is laid around the large picture, where it can be placed to a fraction of a final pixel.
    margins = (_margins(tall, round(height / factor), y), _margins(wide, round(width / factor), x))
    return _resize(np.pad(ink, ((0, 0), *margins)), height, width)


def _margins(length: int, frame: int, centre: float) -> tuple[int, int]:
    before = int(np.clip(round(frame / 2 - centre), 0, frame - length))
    return before, frame - length - before


def _scale(ink: Grey, height: int, width: int, look: ImageStats) -> float:
    return float(min(look.extent, 1) * min(height / ink.shape[1], width / ink.shape[2]))


def _without_specks(mask: NDArray[np.bool_]) -> NDArray[np.bool_]:
    """Drops what has next to no ink and is parted from the subject by empty rows or columns."""
    mask = mask.copy()
    for lines in (mask, mask.T, mask):
        counts = lines.sum(1)
        bands = np.cumsum(counts == 0)
        weights = np.bincount(bands, weights=counts)
        lines[weights[bands] < 0.04 * weights.max()] = False
    return mask


def _thicken(ink: Grey, height: int, width: int, look: ImageStats) -> Grey:
    """A pen's line on a large picture would fade to nothing when that is scaled down."""
    for turn in range(max(ink.shape) // 8):
        # Each turn adds a pixel on both sides, so this stops at the nearest width.
        if (stroke_width(ink.mean(0)) + 1) * _scale(ink, height, width, look) >= look.stroke:
            break
        ink = np.pad(ink, ((0, 0), (1, 1), (1, 1)))
        taller = _spread(ink, axis=1)
        # A square and a cross by turns make a round pen.
        ink = _spread(taller, axis=2) if turn % 2 else np.maximum(taller, _spread(ink, axis=2))
    return ink


def _spread(ink: Grey, *, axis: int) -> Grey:
    return np.maximum(ink, np.maximum(np.roll(ink, 1, axis), np.roll(ink, -1, axis)))


def _resize(ink: Grey, height: int, width: int) -> Grey:
    planes = (Image.fromarray(plane).resize((width, height), Image.Resampling.LANCZOS) for plane in ink)
    return np.stack([np.asarray(plane) for plane in planes]).clip(0, 1)
