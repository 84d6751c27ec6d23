"""What a DeepSpeed config says, in our own terms, so that it means the same under both engines."""

from dataclasses import dataclass, field
from typing import Any, get_args

from mnist_api.model import Json
from mnist_trainer.recipe.section import Section
from mnist_trainer.recipe.settings import Cycle, LossScaling, Warmup, WarmupSchedule

PATH = "recipe.deepspeedConfig"

# These change how DeepSpeed goes about a step and what it prints, never what is learned.
_SWITCHES = ("wall_clock_breakdown", "memory_breakdown", "dump_state", "prescale_gradients")
_ZERO_SWITCHES = (
    "allgather_partitions",
    "contiguous_gradients",
    "overlap_comm",
    "reduce_scatter",
    "round_robin_gradients",
    "stage3_gather_16bit_weights_on_model_save",
)
_ZERO_SIZES = (
    "allgather_bucket_size",
    "reduce_bucket_size",
    "stage3_max_live_parameters",
    "stage3_max_reuse_distance",
    "stage3_param_persistence_threshold",
    "stage3_prefetch_bucket_size",
    "sub_group_size",
)
# These set up DeepSpeed's own monitors, its checkpoints, and parts of it that no recipe calls.
_WITHOUT_EFFECT = (
    "activation_checkpointing",
    "aio",
    "checkpoint",
    "comet",
    "comms_logger",
    "csv_monitor",
    "dataloader_drop_last",
    "disable_allgather",
    "flops_profiler",
    "tensorboard",
    "timers",
    "wandb",
    "zero_force_ds_cpu_optimizer",
)
_ZERO_WITHOUT_EFFECT = (
    "elastic_checkpoint",
    "gather_16bit_weights_on_model_save",
    "ignore_unused_parameters",
    "load_from_fp32_weights",
    "memory_efficient_linear",
    "stage3_gather_fp16_weights_on_model_save",
    "stage3_model_persistence_threshold",
)
_AUTO_WARMUP = 0.1  # of the run, at most


@dataclass(kw_only=True)
class DeepSpeedConfig:
    batch_size: int | None = None
    micro_batch_size: int | None = None
    accumulation: int | None = None
    optimizer: Json = field(default_factory=dict)
    """Fields of OptimizerSettings that the config states."""
    optimizer_defaults: Json = field(default_factory=dict)
    """DeepSpeed's own defaults for those that its optimizer section leaves out."""
    precision: str | None = None
    precisions_off: set[str] = field(default_factory=set)
    loss_scaling: LossScaling | None = None
    zero_stage: int | None = None
    tuning: Json = field(default_factory=dict)
    """Handed to DeepSpeed as it is."""
    zero_tuning: Json = field(default_factory=dict)
    warmup_steps: int | None = None
    ignored: list[str] = field(default_factory=list)
    """The paths of keys that ask for something which a recipe's run has no use for."""


def parse_deepspeed_config(values: Json) -> DeepSpeedConfig:
    root = Section(values, PATH)
    config = DeepSpeedConfig(
        batch_size=root.count("train_batch_size", most=1_000_000),
        micro_batch_size=root.count("train_micro_batch_size_per_gpu", most=1_000_000),
        accumulation=root.count("gradient_accumulation_steps", most=1_000_000),
    )
    if "optimizer" in root:
        _read_optimizer(root.section("optimizer"), config)
    if "scheduler" in root:
        _read_scheduler(root.section("scheduler"), config)
    config.optimizer |= _stated(gradient_clipping=root.number("gradient_clipping"))
    _read_precision(root, config)
    _read_zero(root, config)
    config.tuning = _stated(
        steps_per_print=root.count("steps_per_print"), **{key: root.switch(key) for key in _SWITCHES}
    )
    root.switch("zero_allow_untested_optimizer")  # always on, as the optimizer is torch's
    config.ignored += root.pass_over(_WITHOUT_EFFECT)
    if keys := [each.removeprefix(f"{PATH}.") for each in root.left_over()]:
        verb, them = ("are", "them") if keys[1:] else ("is", "it")
        raise root.refusal(
            ", ".join(keys), f"{verb} not supported: remove {them} (docs/training.md lists the keys that are)"
        )
    return config


def _stated(**values: Any) -> Json:
    return {key: value for key, value in values.items() if value is not None}


def _read_optimizer(section: Section, config: DeepSpeedConfig) -> None:
    kind = section.choice("type", ("SGD", "Adam", "AdamW"))
    if kind is None:
        raise section.refusal("type", "is missing: set it to SGD, Adam or AdamW")
    params = section.section("params")
    absent = {"lr": ("learning_rate", 0.001), "weight_decay": ("weight_decay", 0.0)}
    absent |= {"momentum": ("momentum", 0.0)}
    config.optimizer_defaults = dict(default for key, default in absent.items() if key not in params)
    config.optimizer = _stated(
        name=kind.lower(), learning_rate=params.number("lr"), weight_decay=params.number("weight_decay")
    )
    if kind == "SGD":
        momentum = params.number("momentum", below=1)
        config.optimizer |= _stated(momentum=momentum, nesterov=params.switch("nesterov"))
        if params.number("dampening"):
            raise params.refusal("dampening", "is not supported: remove it")
    else:
        config.optimizer |= _stated(betas=_betas(params), eps=params.number("eps"))
        config.optimizer["adam_w_mode"] = params.switch("adam_w_mode") is not False
        params.switch("torch_adam")  # it always is
        if params.switch("bias_correction") is False:
            raise params.refusal("bias_correction", "cannot be turned off: remove it")


def _betas(params: Section) -> tuple[float, float] | None:
    match betas := params.take("betas"):
        case None:
            return None
        case [int() | float() as first, int() | float() as second] if 0 <= first < 1 and 0 <= second < 1:
            return float(first), float(second)
    raise params.refusal("betas", f"is {betas!r}, but should be two numbers from 0 to below 1")


def _read_scheduler(section: Section, config: DeepSpeedConfig) -> None:
    kinds = (*get_args(WarmupSchedule), "OneCycle")
    kind = section.choice("type", kinds)
    if kind is None:
        raise section.refusal("type", f"is missing: set it to one of {', '.join(kinds)}")
    params = section.section("params")
    config.optimizer["schedule"] = kind
    if kind == "OneCycle":
        _read_cycle(params, config)
    else:
        _read_warmup(kind, params, config)


def _read_cycle(params: Section, config: DeepSpeedConfig) -> None:
    low, peak = params.number("cycle_min_lr"), params.number("cycle_max_lr")
    if low is None:
        raise params.refusal("cycle_min_lr", "is missing: set it to the rate at both ends of the cycle")
    # DeepSpeed cycles only an Adam's momentum, and leaves SGD's alone.
    if params.switch("cycle_momentum") is not False and config.optimizer.get("name") != "sgd":
        raise params.refusal("cycle_momentum", "is on by default, and not supported: set it to false")
    for key in ("cycle_min_mom", "cycle_max_mom", "decay_mom_rate"):
        params.number(key)
    rise, fall = params.count("cycle_first_step_size") or 2000, params.count("cycle_second_step_size")
    rise_stairs = params.count("cycle_first_stair_count", least=0) or 0
    fall_stairs = params.count("cycle_second_stair_count", least=0)
    config.optimizer |= _stated(learning_rate=peak)
    config.optimizer["cycle"] = Cycle(
        min_learning_rate=low,
        rise_steps=rise,
        fall_steps=fall or rise,
        rise_stairs=rise_stairs,
        fall_stairs=rise_stairs if fall_stairs is None else fall_stairs,
        decay_rate=params.number("decay_lr_rate") or 0,
        decay_steps=params.count("decay_step_size", least=0) or 0,
    )


def _read_warmup(kind: str, params: Section, config: DeepSpeedConfig) -> None:
    given, config.warmup_steps = "warmup_num_steps" in params, params.count("warmup_num_steps", least=0)
    warmup = _stated(
        steps=config.warmup_steps,
        largest_share=_AUTO_WARMUP if given and config.warmup_steps is None else None,
        shape=params.choice("warmup_type", ("log", "linear")),
    )
    if kind != "WarmupLR":
        warmup |= _stated(total_steps=params.count("total_num_steps"))
    if kind == "WarmupCosineLR":
        warmup |= _stated(start_ratio=params.number("warmup_min_ratio"))
        warmup |= _stated(end_ratio=params.number("cos_min_ratio"))
    else:
        warmup |= _stated(start_learning_rate=params.number("warmup_min_lr"))
        # As in DeepSpeed, the scheduler's peak replaces the optimizer's lr.
        config.optimizer |= _stated(learning_rate=params.number("warmup_max_lr"))
    config.optimizer["warmup"] = Warmup(**warmup)


def _read_precision(root: Section, config: DeepSpeedConfig) -> None:
    fp16, bf16 = root.section("fp16"), root.section("bf16" if "bf16" in root else "bfloat16")
    autocast = root.section("torch_autocast")
    switches = {"fp16": fp16.switch("enabled"), "bf16": bf16.switch("enabled")}
    wanted = {name for name, enabled in switches.items() if enabled}
    dtype = autocast.choice("dtype", ("bfloat16", "float16", "bf16", "fp16")) or "fp16"
    if autocast.switch("enabled"):
        wanted.add("bf16" if dtype.startswith("b") else "fp16")
    if len(wanted) > 1:
        raise root.refusal("fp16", "and bf16 are both enabled: keep one")
    config.precision = next(iter(wanted), None)
    config.precisions_off = {name for name, enabled in switches.items() if enabled is False} - wanted

    fixed, power = fp16.number("loss_scale"), fp16.count("initial_scale_power", least=0, most=100)
    scaling = _stated(
        initial=fixed or (None if power is None else 2.0**power),
        dynamic=False if fixed else None,
        window=fp16.count("loss_scale_window"),
        hysteresis=fp16.count("hysteresis"),
        minimum=fp16.number("min_loss_scale"),
    )
    config.loss_scaling = LossScaling(**scaling) if scaling else None
    fp16.switch("auto_cast")  # inputs are always cast
    config.ignored += bf16.pass_over(["immediate_grad_update"])


def _read_zero(root: Section, config: DeepSpeedConfig) -> None:
    zero = root.section("zero_optimization")
    config.zero_stage = zero.count("stage", least=0, most=3)
    config.zero_tuning = _stated(
        **{key: zero.switch(key) for key in _ZERO_SWITCHES},
        **{key: zero.count(key, least=0 if key.startswith("stage3") else 2) for key in _ZERO_SIZES},
    )
    config.ignored += zero.pass_over(_ZERO_WITHOUT_EFFECT)
