"""torchvision's classifiers, which know nothing of input_shape and expect three channels."""

import functools
from typing import Any

from torch import nn

from mnist_api.failure import invalid_config
from mnist_api.model import Json
from mnist_trainer.data.streaming.crops import Framing
from mnist_trainer.models.published import PublishedInput
from mnist_trainer.user_code import import_factory

# Their published weights expect pixels from -1 to 1, and have side outputs that a recipe does not train.
_INCEPTIONS = ("googlenet", "inception_v3")
_factory = functools.partial(import_factory, field="recipe.model")


def torchvision_input(model: str) -> PublishedInput:
    steps = _default_weights(model).transforms()
    (side,), (scaled,), halves = steps.crop_size, steps.resize_size, (0.5,) * 3
    mean, std = (halves, halves) if _factory(model).__name__ in _INCEPTIONS else (steps.mean, steps.std)
    framing = Framing(channels=3, height=side, width=side, centre=min(1, side / scaled))
    return PublishedInput(framing=framing, mean=tuple(mean), std=tuple(std))


def download_torchvision(model: str) -> nn.Module:
    network: nn.Module = _factory(model)(weights=_default_weights(model), progress=False)
    return network


def _default_weights(model: str) -> Any:
    factory = _factory(model)
    from torchvision.models import get_model_weights

    try:
        return get_model_weights(factory).DEFAULT
    except (ValueError, AttributeError):
        raise invalid_config(
            f"{model} has no published weights: name one such as torchvision.models:resnet18"
        ) from None


def build_torchvision(
    model: str, arguments: Json, *, input_shape: tuple[int, ...], classes: int
) -> nn.Module:
    """Only the first convolution changes, so model.pt keeps torchvision's keys."""
    factory, channels = _factory(model), input_shape[0]
    if arguments.get("weights") or arguments.get("pretrained"):
        raise invalid_config(
            f"{model} gets its weights by recipe.pretrained: set that, and remove them from modelArgs"
        )
    if factory.__name__ in _INCEPTIONS:
        arguments = {"aux_logits": False, "init_weights": True} | arguments
    try:
        network = factory(num_classes=classes, **arguments)
    except (TypeError, ValueError) as error:
        raise invalid_config(
            f"{model} cannot be built ({error}): correct recipe.model or modelArgs"
        ) from None
    if not isinstance(network, nn.Module):
        raise invalid_config(f"{model} is not a model: name one, such as torchvision.models:resnet18")
    stem = next((module for module in network.modules() if isinstance(module, nn.Conv2d)), None)
    if stem is not None and stem.in_channels != channels:
        stem.in_channels = channels
        stem.weight = nn.Parameter(stem.weight.new_empty(stem.out_channels, channels, *stem.kernel_size))
        nn.init.kaiming_normal_(stem.weight, mode="fan_out", nonlinearity="relu")  # as ResNet's own
    return network
