"""What --dataset names on this machine. It imports nothing slow."""

from pathlib import Path

from mnist_api.failure import invalid_config
from mnist_api.flags import data_source, with_data_source
from mnist_api.recipe import Data
from mnist_api.urls import without_secrets


def local_source(text: str) -> str:
    """With a path made absolute."""
    in_bucket = text.startswith("s3://")
    if ("://" in text and not in_bucket) or not text:
        raise invalid_config(
            f"{without_secrets(text)!r} is no data set's name, path or factory: "
            "a URL goes in recipe.data, with its sha256"
        )
    return str(Path(text).absolute()) if data_source(text) == "path" and not in_bucket else text


def with_source(data: Data, text: str) -> Data:
    return Data.model_validate(with_data_source(data.to_json(), local_source(text)))
