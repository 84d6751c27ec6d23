"""Image files of any mode, to bytes of shape [channels, height, width]."""

import contextlib
import errno
import logging
import re
import struct
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray
from pi_heif import register_heif_opener
from PIL import Image, ImageChops, ImageStat, UnidentifiedImageError

from mnist_api.failure import TrainingError
from mnist_api.reasons import Reason
from mnist_trainer.data.dataset import invalid_data
from mnist_trainer.data.idx import Bytes

log = logging.getLogger(__name__)
EXTENSIONS = re.compile(
    r"\.(a?png|jp(e|e?g|2)|jfif?|pjpe?g?|mpo|bmp|dib|gif|tiff?|webp|avif|hei[cf]|p[bgnp]m)$", re.IGNORECASE
)
MOST_PIXELS = 89_478_485  # Pillow's own bound
_FORMATS = ("JPEG", "PNG", "BMP", "DIB", "GIF", "TIFF", "WEBP", "AVIF", "HEIF", "JPEG2000", "PPM")
_KNOWN = "PNG, JPEG, WebP, AVIF, HEIC, BMP, GIF, TIFF or PNM"
_ORIENTATION = 0x0112
_QUARTER_TURNS = (5, 6, 7, 8)
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_OF_THE_FILE = (None, errno.ENOENT, errno.EACCES, errno.EISDIR, errno.ELOOP, errno.EINVAL)
_DAMAGE = (OSError, SyntaxError, ValueError, EOFError, RuntimeError, IndexError, struct.error)
_formats_with_frames: set[str | None] = set()

register_heif_opener(thumbnails=False)
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)  # such a picture is refused below


class UnreadableError(TrainingError):
    """Of one picture, and not of the storage that it is on."""


def unreadable(message: str) -> UnreadableError:
    return UnreadableError(Reason.INVALID_DATA, message)


@contextlib.contextmanager
def refusing_unreadable(name: object) -> Iterator[None]:
    try:
        yield
    except (Image.DecompressionBombWarning, Image.DecompressionBombError):
        raise unreadable(f"{name} has over {MOST_PIXELS:,} pixels: scale it down") from None
    except UnidentifiedImageError:
        raise unreadable(f"{name} is not a {_KNOWN} image: convert it, or leave it out") from None
    except _BrighterThanWhiteError as error:
        raise invalid_data(f"{name} {error}") from None
    except _DAMAGE as error:
        cause = getattr(error, "strerror", None) or error
        if getattr(error, "errno", None) not in _OF_THE_FILE:
            message = f"{name} cannot be read ({cause}): check the volume, and that the disk has room"
            raise TrainingError(Reason.STORAGE_FAILED, message) from None
        raise unreadable(f"{name} cannot be read ({cause}): correct it, or leave it out") from None


@contextlib.contextmanager
def open_picture(file: Path | BinaryIO, name: object = None) -> Iterator[Image.Image]:
    """Reads only the header. What goes wrong in decoding, inside the block, is refused too."""
    with refusing_unreadable(name or file), Image.open(file, formats=_FORMATS) as image:
        if image.width * image.height > MOST_PIXELS:
            raise Image.DecompressionBombError
        # A phone's JPEG may have a preview as its second frame.
        if image.format not in (*_formats_with_frames, "MPO") and getattr(image, "is_animated", False):
            _formats_with_frames.add(image.format)
            log.warning("%s has several frames: of such files only the first is read", name or file)
        yield image


def upright_size(image: Image.Image) -> tuple[int, int]:
    """Height and width. Pillow turns a TIFF itself, and would decode a PNG to look for its EXIF."""
    known = image.format != "TIFF" and (image.format != "PNG" or "exif" in image.info)
    turned = known and image.getexif().get(_ORIENTATION) in _QUARTER_TURNS
    return (image.width, image.height) if turned else (image.height, image.width)


def is_grey(image: Image.Image) -> bool:
    return image.mode in ("1", "L", "LA", "F") or image.mode.startswith("I")


def is_deep(image: Image.Image) -> bool:
    """Whether it has more than 8 bits a channel. Ask before it is decoded."""
    return image.mode == "F" or image.mode.startswith("I") or _has_deep_colours(image)


def to_array(
    image: Image.Image, *, channels: int, size: Sequence[int] | None = None, white: float | None = None
) -> Bytes:
    flat = flatten(image, white).convert("L" if channels == 1 else "RGB")
    if size and (flat.height, flat.width) != tuple(size):
        flat = flat.resize((size[1], size[0]), Image.Resampling.BILINEAR)
    return np.atleast_3d(np.array(flat)).transpose(2, 0, 1)


def flatten(image: Image.Image, white: float | None = None) -> Image.Image:
    """Upright, opaque and with 8 bits a channel. `white` is recipe.data.pixelMax."""
    deep = is_deep(image)
    if white and white > 255 and _stated_white(image) not in (None, 65535):
        white = None
    if white and _has_deep_colours(image):
        return _scaled(_deep_colours(image), white)
    image = _upright(image)
    if deep and is_grey(image):  # Pillow would clip these at 255
        values = np.asarray(image)
        return _scaled(values, white or (65535 if image.mode != "F" else 1 if values.max() <= 1 else 255))
    if image.has_transparency_data:
        image = _opaque(image.convert("RGBA"))
    if white and white < 255:
        return _scaled(np.asarray(image.convert("L" if is_grey(image) else "RGB")), white)
    return image


def _upright(image: Image.Image) -> Image.Image:
    """Not ImageOps.exif_transpose, which also rewrites the other tags, and fails on a malformed one."""
    image.load()
    turn = _TURNS.get(image.getexif().get(_ORIENTATION, 1))
    return image if turn is None else image.transpose(turn)


def _opaque(layer: Image.Image) -> Image.Image:
    """On white like a viewer, unless what is drawn is itself white and would vanish."""
    opacity = layer.getchannel("A")
    shown = ImageStat.Stat(ImageChops.multiply(layer.convert("L"), opacity)).sum[0]
    light = 255 * shown > 224 * ImageStat.Stat(opacity).sum[0]
    return Image.alpha_composite(Image.new("RGBA", layer.size, "black" if light else "white"), layer)


class _BrighterThanWhiteError(Exception):
    pass


def _scaled(values: NDArray[Any], white: float) -> Image.Image:
    if not 0 <= (low := values.min()) <= (high := values.max()) <= white:
        fix = "set recipe.data.pixelMax to the value of white" if low >= 0 else "give plain pixels"
        raise _BrighterThanWhiteError(
            f"has the pixel value {high if low >= 0 else low:g}, outside 0 to {white:g}: {fix}"
        )
    scaled = np.multiply(values, 255 / white, dtype=np.float32)
    return Image.fromarray(np.rint(scaled, out=scaled).astype(np.uint8))


def _has_deep_colours(image: Image.Image) -> bool:
    tiles = getattr(image, "tile", None)
    return bool(tiles and re.search(r"RGB[AX]?;16[BLN]|'RGB', 65535", str(tiles[0].args)))


def _stated_white(image: Image.Image) -> int | None:
    """A PNM file has its own, by which Pillow scales it."""
    tiles = getattr(image, "tile", None)
    white = tiles[0].args[-1] if tiles and image.format == "PPM" else None
    return white if isinstance(white, int) else None


def _deep_colours(image: Any) -> NDArray[Any]:
    """Pillow keeps only the high bytes. Told the opposite byte order, it gives the low ones."""

    def opposite(value: Any) -> Any:
        if isinstance(value, tuple):
            return opposite(value[0]), *value[1:]
        return value[:-1] + ("L" if value.endswith("B") else "B")

    again = Image.open(image.fp, formats=_FORMATS)
    if image.tile[0].codec_name == "ppm":
        image.tile = [image.tile[0]._replace(codec_name="raw", args="RGB;16B")]
    elif image.format == "PPM":
        raise ValueError("pixelMax cannot be applied to colours of 16 bits that are written as text")
    again.tile = [tile._replace(args=opposite(tile.args)) for tile in image.tile]
    low, high = (np.asarray(_upright(each), np.uint16)[..., :3] for each in (again, image))
    return high << 8 | low
