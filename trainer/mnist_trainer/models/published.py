"""What the authors of a model say about its input."""

from dataclasses import dataclass

from mnist_trainer.data.streaming.crops import Framing


@dataclass(frozen=True, kw_only=True)
class PublishedInput:
    framing: Framing
    mean: tuple[float, ...]
    std: tuple[float, ...]

    def normalisation(self, channels: int) -> tuple[tuple[float, ...], tuple[float, ...]]:
        if channels == len(self.mean):
            return self.mean, self.std
        mean, std = (sum(values) / len(values) for values in (self.mean, self.std))
        return (mean,) * channels, (std,) * channels
