"""Loss scaling for fp16. One implementation for both engines, so that a run can change engine midway."""

import torch
from torch import Tensor

from mnist_trainer.recipe.settings import LossScaling


class LossScale:
    """Halves the scale after `hysteresis` overflows, and doubles it after `window` steps without one."""

    def __init__(self, settings: LossScaling, device: torch.device, saved: Tensor | None) -> None:
        self._settings = settings
        fresh = torch.tensor([settings.initial, 0, 0], dtype=torch.float32)
        self.state = (fresh if saved is None else saved).to(device, copy=True)

    @property
    def scale(self) -> Tensor:
        return self.state[0]

    def unscale(self, gradients: list[Tensor]) -> Tensor:
        """In place. Returns 1 on the device if any value overflowed, else 0."""
        overflow = torch.zeros((), device=self.state.device)
        torch._amp_foreach_non_finite_check_and_unscale_(gradients, overflow, self.scale.reciprocal())
        return overflow

    def update(self, overflow: Tensor) -> None:
        if not self._settings.dynamic:
            return
        scale, clean_steps, overflows = self.state.unbind()
        clean_steps, overflows = (clean_steps + 1) * (1 - overflow), overflows + overflow
        shrink = (overflow > 0) & (overflows >= self._settings.hysteresis)
        grow = clean_steps >= self._settings.window
        scale = torch.where(shrink, (scale / 2).clamp(min=self._settings.minimum), scale * (1 + grow.float()))
        self.state.copy_(torch.stack([scale, clean_steps * ~grow, overflows * ~grow]))
