"""The earlier name of `mnist_api.display`."""

from mnist_api.display import display

__all__ = ["display"]
