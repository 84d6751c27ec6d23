"""The earlier name of `mnist_client.MnistError`."""

from mnist_api.errors import MnistError as CommandError

__all__ = ["CommandError"]
