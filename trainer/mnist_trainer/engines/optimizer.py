"""Fused SGD and Adam through torch's functional API. Its optimizer classes would import torch._dynamo."""

from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor
from torch.optim.adam import adam
from torch.optim.sgd import sgd

from mnist_trainer.engines.engine import OptimizerState
from mnist_trainer.recipe.settings import OptimizerSettings


def moment_names(settings: OptimizerSettings) -> tuple[str, ...]:
    """The state that has the shape of its parameter."""
    if settings.name == "sgd":
        return ("momentum_buffer",) if settings.momentum else ()
    return ("exp_avg", "exp_avg_sq")


def rate_groups(
    parameters: dict[str, Tensor], settings: OptimizerSettings, head: Collection[str]
) -> list[tuple[float, dict[str, Tensor]]]:
    """Each with the factor on its learning rate."""
    groups: dict[float, dict[str, Tensor]] = {}
    for name, parameter in parameters.items():
        groups.setdefault(1 if name in head else settings.backbone_factor, {})[name] = parameter
    return list(groups.items())


class FusedOptimizer:
    def __init__(
        self,
        parameters: dict[str, Tensor],
        settings: OptimizerSettings,
        saved: OptimizerState,
        head: Collection[str] = (),
    ) -> None:
        self._settings = settings
        self._groups = rate_groups(parameters, settings, head)
        device = next(iter(parameters.values())).device
        # Tensors, so that a captured step sees a new rate. CUDA's kernels take fp32, and the CPU's a double.
        exact = torch.float64 if device.type == "cpu" else torch.float32
        self._rates = [torch.zeros((), dtype=exact, device=device) for _ in self._groups]
        self.state: OptimizerState = {}
        for name, parameter in parameters.items():
            # Fused kernels walk memory blindly, so the state must have the strides of its parameter.
            state = {moment: torch.zeros_like(parameter) for moment in moment_names(settings)}
            if settings.name != "sgd":
                state["step"] = torch.zeros((), device=parameter.device)
            for key, value in saved.get(name, {}).items():
                state[key].copy_(value)
            self.state[name] = state

    def set_rate(self, learning_rate: float) -> None:
        for (factor, _), rate in zip(self._groups, self._rates, strict=True):
            rate.fill_(learning_rate * factor)

    @torch.no_grad()
    def step(self, *, skip: Tensor | None = None) -> None:
        """`skip` is 1 or 0 on the device, so that the host need not learn whether gradients overflowed."""
        for (_, group), rate in zip(self._groups, self._rates, strict=True):
            self._step(group, rate, skip)

    def _step(self, group: dict[str, Tensor], learning_rate: Any, skip: Tensor | None) -> None:
        settings = self._settings
        gradients = {name: each.grad for name, each in group.items() if each.grad is not None}
        parameters = [group[name] for name in gradients]
        states = [self.state[name] for name in gradients]
        if settings.name == "sgd":
            sgd(
                parameters,
                list(gradients.values()),
                [state.get("momentum_buffer") for state in states],
                fused=True,
                found_inf=skip,
                lr=learning_rate,
                momentum=settings.momentum,
                nesterov=settings.nesterov,
                dampening=0,
                weight_decay=settings.weight_decay,
                maximize=False,
            )
        else:
            adam(
                parameters,
                list(gradients.values()),
                [state["exp_avg"] for state in states],
                [state["exp_avg_sq"] for state in states],
                [],
                [state["step"] for state in states],
                fused=True,
                found_inf=skip,
                lr=learning_rate,
                beta1=settings.betas[0],
                beta2=settings.betas[1],
                eps=settings.eps,
                weight_decay=settings.weight_decay,
                decoupled_weight_decay=settings.decoupled,
                amsgrad=False,
                maximize=False,
            )
