"""The contents of result.json, which are also status.result."""

from typing import Self

from pydantic import Field, model_validator

from mnist_api.findings import Finding
from mnist_api.model import Record
from mnist_api.resume import Resume

RESULT_FORMAT = 1
"""A recipe's, in which every figure of a classifier is present."""
SCRIPT_RESULT_FORMAT = 2
"""A script's, which has only what the script made known."""
_OF_EVERY_RECIPE = (
    "model",
    "engine",
    "precision",
    "epochs",
    "samples_seen",
    "train_loss",
    "test_loss",
    "accuracy",
    "samples_per_second",
    "weights_sha256",
)


class Result(Record):
    format_version: int = RESULT_FORMAT
    """The version of this format: 1 for a recipe, 2 for a script, which has only the figures it gave."""
    model: str | None = None
    """The model's name or factory."""
    engine: str | None = None
    """The engine that ran the last step."""
    zero_stage: int | None = None
    """Its ZeRO stage, under DeepSpeed."""
    precision: str | None = None
    """The precision that was used: fp32, bf16 or fp16."""
    device: str
    """cpu, or cuda."""
    device_name: str | None = None
    """The GPU's model."""
    world_size: int
    """Processes at the last step."""
    epochs: int | None = None
    """Epochs begun."""
    steps: int
    """Optimizer steps."""
    samples_seen: int | None = None
    """Training images in those steps."""
    resumed_from_step: int
    """The step at which the last start began. 0 if it began afresh."""
    resume: Resume | None = None
    """The worst verdict on the run's resumes. Absent if it never resumed."""
    train_loss: float | None = None
    """The mean training loss of the last epoch. For a script, the last loss that it logged."""
    test_loss: float | None = None
    """The mean cross-entropy over the test images."""
    accuracy: float | None = None
    """The share of test images that were classified right (0 to 1), each counted once.
    For a script, the last accuracy that it logged."""
    validation_loss: float | None = None
    """The mean cross-entropy over the validation images, if the run has any."""
    validation_accuracy: float | None = None
    """The accuracy on them. Choose between runs by this, so that the test accuracy stays unbiased."""
    macro_f1: float | None = None
    """The mean F1 score of the classes on the test images, in which a rare class counts like any other."""
    validation_macro_f1: float | None = None
    """The same on the validation images."""
    best_epoch: int | None = None
    """Under keepBest, the epoch that the weights and the scores are of."""
    train_seconds: float
    """Time in training steps, summed over starts."""
    samples_per_second: float | None = None
    """samplesSeen over trainSeconds."""
    weights_sha256: str | None = Field(default=None, alias="weightsSha256")
    """A digest of the final weights and buffers."""
    metrics: dict[str, float] | None = None
    """The last value of each other number that a script logged."""
    goodput: float | None = None
    """Time in work that was kept, over the time since the first step (0 to 1). Suspension is left out."""
    lost_seconds: dict[str, float] | None = None
    """The rest of that time, by cause."""
    restarts: int | None = None
    """Restarts that counted towards recovery.maxRestarts."""
    findings: list[Finding] | None = None
    """What cost the run time or put it at risk, the most costly first. Absent if nothing did."""

    def shortfall(self, min_accuracy: float | None) -> str | None:
        """Why this result fails spec.minAccuracy, with the fix. None if it passes."""
        if min_accuracy is None or (self.accuracy is not None and self.accuracy >= min_accuracy):
            return None
        if self.accuracy is None:
            return "the script logged no accuracy: call mnist_runtime.log(accuracy=…), or remove minAccuracy"
        fix = f"train longer or change the {'recipe' if self.format_version == RESULT_FORMAT else 'script'}"
        return f"accuracy {self.accuracy:.2%} is below minAccuracy {min_accuracy:.2%}: {fix}"

    @model_validator(mode="after")
    def _is_whole(self) -> Self:
        missing = [field for field in _OF_EVERY_RECIPE if getattr(self, field) is None]
        if missing and self.format_version == RESULT_FORMAT:
            raise ValueError(f"a recipe's result needs {missing[0]}")
        return self
