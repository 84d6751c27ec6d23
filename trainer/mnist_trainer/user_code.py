"""Finds the function that `package.module:name` stands for."""

import contextlib
import importlib
from collections.abc import Callable, Iterator
from typing import Any

from mnist_api.failure import TrainingError, invalid_config
from mnist_api.reasons import Reason

_FIX = "put working code in recipe.code or in the image, or locally beside the manifest"
_PACKAGE_FIX = "add it to recipe.requirements, or if it is your own module, to the code"


class MissingCodeError(TrainingError):
    """The module is not on the path, or does not import."""

    def locally(self) -> TrainingError:
        """With the fix for a saved run, which has no manifest to put code beside."""
        cause = self.message.removesuffix(_FIX)
        return TrainingError(self.reason, f"{cause}say where its Python files are with --code")


class MissingPackageError(MissingCodeError):
    def locally(self) -> TrainingError:
        cause = self.message.removesuffix(_PACKAGE_FIX)
        return TrainingError(
            self.reason, f"{cause}install it, or if it is your own, pass its folder as --code"
        )


def missing_package(error: ModuleNotFoundError, who: str) -> MissingPackageError:
    what = f"the package {error.name}, which is not installed" if error.name else f"a package ({error})"
    return MissingPackageError(Reason.INVALID_CONFIG, f"{who} needs {what}: {_PACKAGE_FIX}")


@contextlib.contextmanager
def naming_missing_packages(who: str) -> Iterator[None]:
    """For the imports inside a function."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise missing_package(error, who) from None


def import_factory(reference: str, field: str) -> Callable[..., Any]:
    module_name, _, name = reference.partition(":")
    try:
        module = importlib.import_module(module_name)
    except (ImportError, SyntaxError) as error:
        if isinstance(error, ModuleNotFoundError) and not f"{module_name}.".startswith(f"{error.name}."):
            raise missing_package(error, f"{field} {reference}") from None
        raise MissingCodeError(
            Reason.INVALID_CONFIG,
            f"{field} {reference} cannot be imported ({error}): {_FIX}",
        ) from None
    factory: Callable[..., Any] | None = getattr(module, name, None)
    if not callable(factory):
        raise invalid_config(f"{module_name} has no function or class named {name}: correct {field}")
    return factory
