"""scores.json: the answers on the test split, summed up, so that a folder can be judged without its data."""

import base64
import io
import json
from collections import Counter
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from mnist_api.model import Record
from mnist_api.names import SCORES_FILE
from mnist_api.result import Result
from mnist_store import Folder
from mnist_store.versioned import decode_versioned
from mnist_trainer.data.dataset import Split
from mnist_trainer.data.streaming.pictures import Pictures
from mnist_trainer.results.scores import Mistake, Scores, confuse, find_mistakes

SCORES_FORMAT = 1
_MISTAKES, _THUMBNAIL, _LARGEST_PNG = 24, 192, 64


class _ScoresFile(Record):
    format_version: int = SCORES_FORMAT
    weights_sha256: str
    loss: float
    confusion: list[tuple[int, int, int]]
    """True class, answer and images."""
    mistakes: list[Mistake]


def encode_scores(answers: NDArray[np.float32], split: Split, result: Result) -> bytes:
    """`answers` has the class and its probability for each image."""
    classes = answers[:, 0].astype(np.int64)
    stored = _ScoresFile(
        weights_sha256=result.weights_sha256,
        loss=result.test_loss,
        confusion=[(*pair, count) for pair, count in sorted(confuse(split.labels, classes).items())],
        mistakes=illustrated(find_mistakes(split.labels, classes, answers[:, 1]), split),
    )
    return json.dumps(stored.to_json()).encode() + b"\n"


def read_scores(folder: Folder, result: Result, class_names: tuple[str, ...]) -> Scores | None:
    """None also if they are of other weights, as when an older trainer has overwritten the run."""
    if (content := folder.read(SCORES_FILE)) is None:
        return None
    where, fix = f"{folder.location}/{SCORES_FILE}", "is damaged: copy it again, or remove it"
    stored = decode_versioned(_ScoresFile, content, where=where, newest=SCORES_FORMAT, if_damaged=fix)
    if stored.weights_sha256 != result.weights_sha256:
        return None
    confusion = Counter({(truth, answer): count for truth, answer, count in stored.confusion})
    return Scores(class_names=class_names, confusion=confusion, loss=stored.loss, mistakes=stored.mistakes)


def illustrated(mistakes: list[Mistake], split: Split) -> list[Mistake]:
    """The first few, with their pictures."""
    images, shown = split.images, []
    for mistake in mistakes[:_MISTAKES]:
        if isinstance(images, Pictures):
            pixels, file = images.read(mistake.index), images.source.name(int(images.rows[mistake.index]))
        else:
            pixels, file = images[mistake.index].transpose(1, 2, 0), None
        picture = Image.fromarray(pixels if pixels.shape[2] == 3 else pixels[..., 0])
        picture.thumbnail((_THUMBNAIL, _THUMBNAIL))
        kind = "png" if max(picture.size) <= _LARGEST_PNG else "jpeg"
        picture.save(stream := io.BytesIO(), kind)
        thumbnail = f"data:image/{kind};base64,{base64.b64encode(stream.getvalue()).decode()}"
        file = file and file.encode(errors="replace").decode()
        shown.append(replace(mistake, file=file, thumbnail=thumbnail))
    return shown
