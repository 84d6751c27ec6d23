"""torchvision's classifiers, which know nothing of input_shape and expect three channels."""

from collections.abc import Callable
from typing import Any

from torch import nn

from mnist_api.failure import invalid_config
from mnist_api.model import Json
from mnist_trainer.models.published import PublishedInput

# Their published weights expect pixels from -1 to 1, and have side outputs that a recipe does not train.
_INCEPTIONS = ("googlenet", "inception_v3")


def torchvision_input(factory: Callable[..., object], model: str) -> PublishedInput:
    steps = _default_weights(factory, model).transforms()
    (side,), (scaled,), halves = steps.crop_size, steps.resize_size, (0.5,) * 3
    mean, std = (halves, halves) if factory.__name__ in _INCEPTIONS else (steps.mean, steps.std)
    return PublishedInput(size=(side, side), centre=min(1, side / scaled), mean=tuple(mean), std=tuple(std))


def download_torchvision(factory: Callable[..., Any], model: str) -> nn.Module:
    network: nn.Module = factory(weights=_default_weights(factory, model), progress=False)
    return network


def _default_weights(factory: Callable[..., object], model: str) -> Any:
    from torchvision.models import get_model_weights

    try:
        return get_model_weights(factory).DEFAULT
    except (ValueError, AttributeError):
        raise invalid_config(
            f"{model} has no published weights: name one such as torchvision.models:resnet18"
        ) from None


def build_torchvision(
    factory: Callable[..., object], model: str, arguments: Json, *, channels: int, classes: int
) -> nn.Module:
    """Only the first convolution changes, so model.pt keeps torchvision's keys."""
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
