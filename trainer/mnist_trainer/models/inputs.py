"""The size and the channels in which a recipe's model gets its data."""

from dataclasses import replace

from mnist_api.recipe import BUILT_IN_MODELS
from mnist_trainer.data.dataset import DataSet
from mnist_trainer.data.streaming.crops import Framing
from mnist_trainer.data.streaming.pictures import Pictures
from mnist_trainer.models.published import published_input
from mnist_trainer.recipe.settings import Settings

_BUILT_IN_SIDE = 64


def fit_to_model(data: DataSet, settings: Settings) -> DataSet:
    """Afterwards all its splits are arrays, or all are Pictures."""
    framing, changes = _framing(data, settings), settings.augmentation
    crops = changes and (changes.horizontal_flip or (changes.random_crop or 1) < 1)
    reshaped = framing.shape != data.input_shape
    return data.framed(framing) if crops or reshaped or isinstance(data.train.images, Pictures) else data


def _framing(data: DataSet, settings: Settings) -> Framing:
    framing, published = Framing(*data.input_shape), published_input(settings)
    longest, stated = max(framing.height, framing.width), data.source.image_size
    if published and data.streamed:
        framing = published.framing
    elif published:  # arrays have been cut to their subject
        channels = 3 if framing.channels == 1 and published.framing.channels == 3 else framing.channels
        framing = replace(published.framing, channels=channels, centre=1)
    elif data.streamed and settings.model in BUILT_IN_MODELS and longest > _BUILT_IN_SIDE:
        height, width = (max(1, side * _BUILT_IN_SIDE // longest) for side in framing.shape[1:])
        framing = replace(framing, height=height, width=width)
    return replace(framing, height=stated[0], width=stated[1]) if stated else framing
