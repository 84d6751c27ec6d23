"""model.json: all that it takes to use model.pt without the data set."""

import json

from pydantic import Field, PositiveInt

from mnist_api.model import Json, Record
from mnist_api.recipe import Data
from mnist_api.urls import without_secrets
from mnist_trainer.data.dataset import DataSet
from mnist_trainer.data.streaming.crops import Framing
from mnist_trainer.data.streaming.pictures import Pictures
from mnist_trainer.results.image_stats import ImageStats, measure_stats

CARD_FORMAT = 2


class Card(Record):
    format_version: int = 1
    """2 if it has any of the last four fields, which an older trainer would pass over."""
    model: str
    model_args: Json = Field(default={})
    input_shape: tuple[PositiveInt, PositiveInt, PositiveInt]
    """Channels, height and width."""
    class_names: tuple[str, ...] = Field(min_length=2)
    """In the order of the logits."""
    look: ImageStats
    data: Data
    """As in the recipe, but a path is absolute and a URL has no secrets: this file travels with the model."""
    data_fingerprint: str
    mean: tuple[float, ...] | None = None
    """Of each channel, for pixels from 0 to 1, where the model's authors prescribe it."""
    std: tuple[float, ...] | None = None
    centre_crop: float | None = Field(default=None, gt=0, le=1)
    """The share of a picture's side that is cut from its middle. Without it, a picture is stretched."""
    streamed: bool | None = None

    @property
    def framing(self) -> Framing | None:
        return None if self.centre_crop is None else Framing(*self.input_shape, self.centre_crop)

    def encode(self) -> bytes:
        return json.dumps(self.to_json(), indent=2).encode() + b"\n"


def make_card(model: str, model_args: Json, data: DataSet) -> Card:
    images = data.train.images
    return Card(
        format_version=2 if isinstance(images, Pictures) else 1,
        centre_crop=images.framing.centre if isinstance(images, Pictures) else None,
        streamed=data.streamed or None,
        model=model,
        model_args=model_args,
        input_shape=data.input_shape,
        class_names=data.class_names,
        # New photographs are to be treated as the test pictures were, even if those have a plain background.
        look=ImageStats(polarity="none") if data.streamed else measure_stats(images),
        data=data.source.replace(url=data.source.url and without_secrets(data.source.url)),
        data_fingerprint=data.fingerprint,
    )
