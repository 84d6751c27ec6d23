"""The recipe that each model trains with when nothing else is said."""

import re

from mnist_api.recipe import Augmentation, OptimizerName
from mnist_trainer.recipe.settings import OptimizerSettings, Settings

# Convolutional families with batch normalisation. Their rate would undo what a transformer has learned.
_WITH_BATCH_NORM = re.compile(
    r"resne[xs]?t|(reg|dense|efficient|mobile|mnas|shuffle|ghost|rex|hr|google)net|[ix]n?ception",
    re.IGNORECASE,
)


def optimizer_defaults(name: OptimizerName) -> OptimizerSettings:
    """For an optimizer that is not the model's own, whose learning rate would not suit it."""
    return OptimizerSettings(name=name, learning_rate=0.01 if name == "sgd" else 0.001)


def _one_cycle_adamw(peak: float) -> OptimizerSettings:
    return OptimizerSettings(name="adamw", learning_rate=peak, weight_decay=0.05, schedule="onecycle")


def fine_tuning_defaults(model: str, *, photos: bool) -> Settings:
    """A mirrored digit is another digit, or none, so only `photos` are cropped and mirrored."""
    head, backbone = (0.003, 0.001) if _WITH_BATCH_NORM.search(model) else (0.001, 0.0001)
    return Settings(
        model=model,
        epochs=5,
        global_batch_size=32,
        optimizer=_one_cycle_adamw(head).replace(backbone_learning_rate=backbone),
        augmentation=Augmentation(horizontal_flip=True, random_crop=0.35) if photos else None,
        precision="auto",
    )


def model_defaults(model: str) -> Settings:
    sgd = optimizer_defaults("sgd")
    match model:
        case "fast":
            return Settings(
                model=model,
                epochs=1,
                global_batch_size=128,
                optimizer=_one_cycle_adamw(0.01),
                label_smoothing=0.1,
                precision="auto",
            )
        case "lenet":
            return Settings(model=model, epochs=10, global_batch_size=64, optimizer=sgd.replace(momentum=0.5))
        case "convnet":
            return Settings(model=model, epochs=2, global_batch_size=64, optimizer=sgd, seed=0)
        case "cnn":
            return Settings(model=model, epochs=10, global_batch_size=64, optimizer=sgd)
    return Settings(model=model, epochs=2, global_batch_size=128, optimizer=optimizer_defaults("adamw"))
