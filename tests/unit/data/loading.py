import pytest

from mnist_api.failure import TrainingError
from mnist_api.recipe import Data
from mnist_trainer.data.dataset import Needs
from mnist_trainer.data.load import load_data, read_parts


def load(path=None, **options):
    return load_data(Data(path=path and str(path), **options))


def read(path, **options):
    """The training images and labels as found, with nothing held out."""
    part = read_parts(Data(path=str(path), **options), ["."], Needs())[0]["train"]
    return part.images, part.labels


def refusal(path=None, reason="InvalidData", **options):
    with pytest.raises(TrainingError) as caught:
        load(path, **options)
    assert caught.value.reason == reason
    return caught.value.message
