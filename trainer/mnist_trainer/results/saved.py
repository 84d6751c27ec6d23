"""A finished run in a folder, and its model."""

import atexit
import contextlib
import logging
import math
import shutil
import sys
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

import mnist_store as storage
from mnist_api.credentials import MASK
from mnist_api.failure import invalid_config
from mnist_api.manifest import find_recipe
from mnist_api.model import Json
from mnist_api.names import CARD_FILE, MODEL_CODE_FILE, MODEL_FILE, RESULT_FILE
from mnist_api.reasons import Reason
from mnist_api.recipe import Data
from mnist_api.result import SCRIPT_RESULT_FORMAT, Result
from mnist_api.urls import without_secrets
from mnist_store.versioned import decode_versioned
from mnist_trainer.data.idx import Bytes
from mnist_trainer.data.progress import with_progress
from mnist_trainer.data.streaming.pictures import Pictures, Rows
from mnist_trainer.results.card import CARD_FORMAT, Card, with_secrets
from mnist_trainer.results.running import open_run_folder

if TYPE_CHECKING:
    from torch import Tensor

    from mnist_trainer.models.classifier import Classifier

log = logging.getLogger(__name__)
_BATCH_IMAGES, _BATCH_PIXELS = 500, 1 << 21


@dataclass(frozen=True, kw_only=True)
class SavedRun:
    folder: storage.Folder
    card: Card
    result: Result

    @property
    def name(self) -> str:
        return self.folder.location.rpartition("/")[2]

    def read_recipe(self) -> Json | None:
        """As in its manifest, which a user may have left behind or edited."""
        try:
            return find_recipe(storage.read_manifest_text(self.folder) or "")
        except storage.StorageError as error:
            log.warning("warning: going on without the manifest: %s", error)
            return None

    def read_source(self) -> Data:
        """The card's data, with its secrets as far as the variables or the manifest have them."""
        data = self.card.data.replace(factory_args=with_secrets(self.card.data.factory_args))
        if data.url:
            whole = (self.read_recipe() or {}).get("data", {}).get("url")
            if isinstance(whole, str) and MASK not in whole and without_secrets(whole) == data.url:
                return data.replace(url=whole)
        return data


def open_finished(location: str) -> tuple[storage.Folder, Result]:
    """A recipe's run or a script's."""
    folder = open_run_folder(location)
    if (result := storage.read_result(folder)) is None:
        raise invalid_config(f"{location} holds no {RESULT_FILE}: name the folder of a finished run")
    return folder, result


def open_saved(location: str, code: Sequence[Path]) -> SavedRun:
    """Also puts the places where its factories may be on the path."""
    folder, result = open_finished(location)
    if result.format_version == SCRIPT_RESULT_FORMAT:
        raise invalid_config(
            f"{location} is a script's run, whose model only that script knows: see its work folder"
        )
    if (content := folder.read(CARD_FILE)) is None:
        raise invalid_config(
            f"{location} holds no {CARD_FILE}: copy it too, or train again with this trainer"
        )
    # Last, so that a stray file there cannot shadow a library.
    sys.path += [str(each.parent if each.is_file() else each) for each in code]
    sys.path += [folder.location, *_stored_code(folder), "."]
    where, fix = f"{folder.location}/{CARD_FILE}", "is damaged: fetch or copy it again"
    card = decode_versioned(Card, content, where=where, newest=CARD_FORMAT, if_damaged=fix)
    return SavedRun(folder=folder, card=card, result=result)


def _stored_code(folder: storage.Folder) -> list[str]:
    if "://" not in folder.location:
        return [f"{folder.location}/{MODEL_CODE_FILE}"]
    if (archive := folder.read(MODEL_CODE_FILE)) is None:
        return []
    atexit.register(shutil.rmtree, scratch := tempfile.mkdtemp(prefix="mnist-code-"))
    (copy := Path(scratch, MODEL_CODE_FILE)).write_bytes(archive)
    return [str(copy)]


def load_classifier(run: SavedRun) -> "Classifier":
    import torch  # only now, so that a mistake in the arguments is answered at once

    from mnist_trainer.models.build import build_classifier
    from mnist_trainer.models.weights import load_weights, read_state_dict
    from mnist_trainer.recipe.defaults import model_defaults

    card, where = run.card, f"{run.folder.location}/{MODEL_FILE}"
    weights = read_state_dict(storage.read_model(run.folder), where, "copy it again")
    settings = model_defaults(card.model).replace(model_args=with_secrets(card.model_args))
    classifier = build_classifier(
        settings, input_shape=card.input_shape, classes=len(card.class_names), precision="fp32"
    )
    if card.mean and card.std:
        classifier.set_normalisation(card.mean, card.std)
    load_weights(classifier.network, weights, Reason.CHECKPOINT_REFUSED, where)
    return classifier.eval().to("cuda" if torch.cuda.is_available() else "cpu")


def log_probabilities(classifier: "Classifier", images: Bytes | Pictures) -> NDArray[np.float32]:
    """The row of a picture that is skipped is NaN."""
    import torch

    device = next(classifier.parameters()).device
    size = max(1, min(_BATCH_IMAGES, _BATCH_PIXELS // math.prod(images.shape[1:])))
    found = np.full((len(images), classifier.classes), np.nan, np.float32)
    parts = np.split(np.arange(len(images)), range(size, len(images), size))
    with torch.no_grad():
        for positions, batch in with_progress(_batches(images, parts), "scoring batches", len(parts)):
            if len(positions):
                found[positions] = classifier(batch.to(device)).log_softmax(1).cpu().numpy()
    return found


def _batches(images: Bytes | Pictures, parts: list[Rows]) -> Iterator[tuple[Rows, "Tensor"]]:
    import torch

    from mnist_trainer.data.streaming.decoders import Decoders, Request

    if not isinstance(images, Pictures):
        yield from ((part, torch.from_numpy(images[part])) for part in parts)
        return
    with contextlib.closing(Decoders([images], batch_size=len(parts[0]))) as decoders:
        for decoded in decoders.stream(Request(images, part) for part in parts):
            yield decoded.positions, decoded.images
