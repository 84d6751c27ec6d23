"""Errors that a model would raise again at every start, as one line that is not retried."""

import re
import sys
import traceback

from mnist_api.failure import TrainingError, invalid_config
from mnist_api.model import Json
from mnist_api.worker import one_line
from mnist_runtime.errors import describe, describe_and_print
from mnist_trainer.data.dataset import describe_shape
from mnist_trainer.user_code import missing_package

# torch has no exception type for them.
_SHAPES = re.compile(
    r"shapes cannot be multiplied|is invalid for input of size|size mismatch|must match the (existing )?size"
    r"|to have \d+ channels|Kernel size can't be greater|Output size is too small|normalized_shape"
    r"|Sizes of tensors must match|should contain \d+ elements|expected \dD .*input|Dimension out of range"
    r"|Expected size|broadcast|Wrong image (height|width)|Input (height|width)|input_size|embedding dimension"
    r"|values to unpack|view size is not compatible|Expected more than 1 (value|spatial)"
    r"|number of dimensions",
    re.IGNORECASE,
)
# What DDP and ZeRO say, and what it means for the model.
_OF_ENGINES = {
    r"marked as ready twice|ready only once|has already been reduced": (
        "sends gradients to one parameter twice in a backward pass",
        "call checkpoint() with use_reentrant=False",
    ),
    r"Expected to have finished reduction": (
        "leaves out some of its layers in some steps",
        "run every layer and multiply by 0 what it skips, or call checkpoint() with use_reentrant=False",
    ),
    r"DDP expects same model|params.*not match|appears not to match": (
        "is not the same on every rank",
        "make its factory give the same layers each time",
    ),
    r"modified by an inplace operation": (
        "changes a tensor in place that its backward pass needs",
        "write x = x + y for x += y, and remove inplace=True",
    ),
    r"backward through the graph a second time": (
        "keeps a tensor of one step for the next",
        "store it with .detach()",
    ),
}


def describe_failure(error: BaseException) -> Json:
    """A rank's, for its supervisor."""
    if isinstance(error, TrainingError):
        return {"reason": error.reason, "message": error.message}
    return describe_and_print(error)


def fault_of_forward(
    error: Exception, image_shape: tuple[int, ...], *, sharded: bool
) -> TrainingError | None:
    """`sharded` is ZeRO 3, under which a parameter is empty outside its own module's forward."""
    if isinstance(error, ModuleNotFoundError):
        return missing_package(error, "the model")
    if not _SHAPES.search(str(error)):
        return None
    traceback.print_exception(error, file=sys.stderr)
    fails = f"fails at {describe(error).get('origin')} ({one_line(str(error), 300)})"
    if sharded:
        return invalid_config(
            f"under ZeRO 3 the model {fails}, as a layer's parameters exist only while it is called: "
            "call the layer in place of keeping its weight, or set zeroStage to 2"
        )
    return invalid_config(
        f"on images of {describe_shape(image_shape)} the model {fails}: "
        "size its layers by input_shape, or set recipe.data.imageSize"
    )


def fault_of_step(error: BaseException) -> TrainingError | None:
    for pattern, (what, fix) in _OF_ENGINES.items():
        if re.search(pattern, str(error)):
            return invalid_config(f"the model {what}: {fix}")
    return None
