"""The flags that each set one field. mnist-train, the plugin and the client all read them here."""

import re
from collections.abc import Mapping
from os import PathLike
from typing import Annotated, Any, NamedTuple, TypedDict, get_args

from mnist_api.errors import MnistError
from mnist_api.fields import assign, flatten
from mnist_api.labels import parse_labels
from mnist_api.model import Json
from mnist_api.recipe import DEFAULT_MODEL, FACTORY_PATTERN, DataName

SET_HELP = "Set any field, after the other flags; null removes it."
_OPTIMIZER_CHOICES = ("recipe.optimizer.name", "recipe.deepspeedConfig.optimizer")
_DATA_SOURCES = ("name", "path", "url", "sha256", "factory")


class Flags(TypedDict, total=False):
    """Each with its type, the field that it sets, its help, and maybe a word for its value."""

    model: Annotated[str, "recipe.model", "fast, lenet, convnet, cnn, timm/NAME or package.module:factory."]
    pretrained: Annotated[
        bool | str | PathLike[str],
        "recipe.pretrained",
        "Start from published weights, or from this file.",
        "FILE",
    ]
    dataset: Annotated[
        str | PathLike[str], "recipe.data", "A folder, a file, an s3:// URL, a factory or a name.", "SOURCE"
    ]
    validation_fraction: Annotated[float, "recipe.data.validationFraction", "The share to hold out."]
    epochs: Annotated[int, "recipe.epochs", "Passes over the training images."]
    max_steps: Annotated[int, "recipe.maxSteps", "End after this many steps."]
    global_batch_size: Annotated[int, "recipe.globalBatchSize", "Images in a step, over all processes."]
    optimizer: Annotated[str, "recipe.optimizer.name", "sgd, adam or adamw."]
    lr: Annotated[float, "recipe.optimizer.learningRate", "The learning rate, or its peak."]
    momentum: Annotated[float, "recipe.optimizer.momentum", "SGD's momentum."]
    weight_decay: Annotated[float, "recipe.optimizer.weightDecay", "Weight decay."]
    schedule: Annotated[str, "recipe.optimizer.schedule", "constant, cosine or onecycle."]
    label_smoothing: Annotated[float, "recipe.labelSmoothing", "Label smoothing of the training loss."]
    precision: Annotated[str, "recipe.precision", "auto, fp32, bf16 or fp16."]
    seed: Annotated[int, "recipe.seed", "Decides the first weights, the order of the images and dropout."]
    init_from: Annotated[
        str | PathLike[str], "recipe.initFrom", "Start from this finished run's weights.", "RUN"
    ]
    resume_from: Annotated[
        str | PathLike[str], "resumeFrom", "Continue this run, whose files are only read.", "RUN"
    ]
    min_accuracy: Annotated[float, "minAccuracy", "Fail if the test accuracy (0 to 1) ends below this."]
    engine: Annotated[str, "engine", "ddp or deepspeed."]
    zero_stage: Annotated[int, "zeroStage", "DeepSpeed's ZeRO stage, 0 to 3."]
    workers: Annotated[int, "workers", "The number of pods. Locally all workers run on this machine."]
    processes_per_worker: Annotated[int, "processesPerWorker", "Processes of each worker in a CPU run."]
    gpus_per_worker: Annotated[int, "gpusPerWorker", "GPUs of each worker, with one process on each."]
    checkpoint_every_steps: Annotated[int, "checkpoint.everySteps", "Save every so many steps; 0 is off."]
    checkpoint_every_seconds: Annotated[int, "checkpoint.everySeconds", "Save this often; 0 is off."]
    max_restarts: Annotated[int, "recovery.maxRestarts", "Restart after so many crashes or hangs."]
    stall_timeout_seconds: Annotated[int, "recovery.stallTimeoutSeconds", "A hang is no step for this long."]
    image: Annotated[str, "image", "On a cluster, the image of the pods."]
    claim: Annotated[str, "storage.claimName", "On a cluster, keep the run's files on this existing claim."]
    node_selector: Annotated[
        str, "nodeSelector", "On a cluster, labels of the nodes to run on.", "KEY=VALUE,…"
    ]


class Flag(NamedTuple):
    name: str
    """As it is typed, without the two dashes."""
    field: str
    kind: type
    help: str
    metavar: str

    @property
    def keyword(self) -> str:
        return self.name.replace("-", "_")

    @property
    def is_for_recipe(self) -> bool:
        return self.field.startswith("recipe.") or self.field in ("engine", "zeroStage")


def _flag(keyword: str, kind: type, field: str, text: str, metavar: str | None = None) -> Flag:
    typed, usual = {int: (int, "N"), float: (float, "X")}.get(kind, (str, "NAME"))
    return Flag(keyword.replace("_", "-"), field, typed, text, metavar or usual)


FLAGS = tuple(_flag(keyword, *get_args(hint)) for keyword, hint in Flags.__annotations__.items())


def apply_flags(spec: Json, values: Mapping[str, Any]) -> None:
    """`values` are by keyword. What a flag replaces goes with it, such as the other model's arguments."""
    given = {flag: value for flag in FLAGS if (value := values.get(flag.keyword)) is not None}
    stated = flatten(spec)
    if str(values.get("engine")).lower() == "ddp":
        spec.pop("zeroStage", None)
    if values.get("model") not in (None, stated.get("recipe.model", DEFAULT_MODEL)):
        assign(spec, "recipe.modelArgs", None)
    if values.get("claim"):
        spec.pop("storage", None)
    if values.get("momentum") and not any(path.startswith(_OPTIMIZER_CHOICES) for path in stated):
        assign(spec, "recipe.optimizer.name", "sgd")  # only SGD has one
    for flag, value in given.items():
        if flag.name == "dataset":
            value = with_data_source((spec.get("recipe") or {}).get("data") or {}, value)
        elif flag.name == "node-selector":
            value = parse_labels(value)
        elif flag.name == "pretrained" and str(value).casefold() in ("true", "false"):
            value = str(value).casefold() == "true"
        assign(spec, flag.field, value)


def refuse_recipe_flags(values: Mapping[str, Any]) -> None:
    for flag in FLAGS:
        if flag.is_for_recipe and values.get(flag.keyword) is not None:
            raise recipe_flag_refusal(f"--{flag.name}")


def recipe_flag_refusal(flag: str) -> MnistError:
    return MnistError(f"{flag} is for a recipe: put a script's own flags after its name, behind --")


def data_source(text: str) -> str:
    """The field that --dataset sets. A name wins over a folder of that name, which ./ reaches."""
    if text.casefold() in get_args(DataName):
        return "name"
    return "factory" if re.fullmatch(FACTORY_PATTERN, text) else "path"


def with_data_source(data: Json, text: str) -> Json:
    """Keeps the options that still apply."""
    if (field := data_source(text)) == "name":  # the other options were those of the user's own data
        data = {key: value for key, value in data.items() if key == "validationFraction"}
    gone = _DATA_SOURCES if field == "factory" else (*_DATA_SOURCES, "factoryArgs")
    return {key: value for key, value in data.items() if key not in gone} | {field: text}
