"""timm's classifiers, named as on Hugging Face: timm/ARCHITECTURE.TAG."""

import difflib
from dataclasses import replace
from typing import Any

from torch import nn

from mnist_api.failure import invalid_config
from mnist_api.model import Json
from mnist_api.recipe import TIMM_PREFIX
from mnist_trainer.data.streaming.crops import Framing
from mnist_trainer.models.published import PublishedInput
from mnist_trainer.user_code import naming_missing_packages


def timm_input(model: str) -> PublishedInput:
    config = _config(model)
    framing = replace(Framing(*config.input_size), centre=min(1, config.crop_pct))
    return PublishedInput(framing=framing, mean=tuple(config.mean), std=tuple(config.std))


def build_timm(
    model: str, arguments: Json, *, input_shape: tuple[int, ...], classes: int, download: bool = False
) -> nn.Module:
    config = _config(model)
    import timm

    if "pretrained" in arguments:
        raise invalid_config("recipe.modelArgs.pretrained is recipe.pretrained: move it there")
    if download and not config.has_weights:
        raise invalid_config(
            f"{model} has no published weights: choose another, or give recipe.pretrained a file"
        )
    keywords: Json = {"num_classes": classes, "in_chans": input_shape[0]}
    if config.fixed_input_size and input_shape[1:] != config.input_size[1:]:
        keywords["img_size"] = input_shape[1:]
    try:
        network: nn.Module = timm.create_model(
            model.removeprefix(TIMM_PREFIX), pretrained=download, **keywords | arguments
        )
    except (TypeError, AssertionError) as error:
        raise invalid_config(
            f"{model} cannot be built ({error}): correct recipe.modelArgs or data.imageSize"
        ) from None
    return network


def _config(model: str) -> Any:
    with naming_missing_packages(model):
        import timm

    name = model.removeprefix(TIMM_PREFIX)
    try:
        config = timm.models.get_pretrained_cfg(name, allow_unregistered=timm.is_model(name))
    except RuntimeError:
        close = difflib.get_close_matches(name, timm.list_models(include_tags=True), n=3)
        fix = " or ".join(TIMM_PREFIX + each for each in close)
        fix = f"did you mean {fix}?" if fix else "correct recipe.model"
        raise invalid_config(f"timm {timm.__version__} has no model {name}: {fix}") from None
    return config or timm.models.PretrainedCfg()
