"""The built-in networks. The names of their layers are the keys of model.pt, so they must not change.

All give logits. Where a ReLU meets a max pool, the pool comes first: the result is the same, on a
quarter of the values.
"""

from collections.abc import Sequence
from itertools import pairwise
from math import ceil, prod

from torch import Tensor, nn
from torch.nn.functional import dropout, dropout2d, max_pool2d, relu

_MNIST = (1, 28, 28)


class Fast(nn.Module):
    """Shrinks the image at once and pads nothing, so that it passes 99% within seconds on a CPU."""

    SMALLEST_SIDE = 1

    def __init__(
        self, input_shape: tuple[int, ...] = _MNIST, classes: int = 10, *, channels: Sequence[int] = (32, 64)
    ) -> None:
        super().__init__()
        colours, *sides = input_shape
        # Only an image that is too small to last through the convolutions is padded.
        rows, columns = (ceil(max(0, 8 * len(channels) - side) / 2) for side in sides)
        first = nn.Conv2d(colours, channels[0], 6, stride=2, padding=(rows, columns), bias=False)
        layers = [first, nn.MaxPool2d(2, ceil_mode=True), nn.BatchNorm2d(channels[0]), nn.ReLU(inplace=True)]
        for inputs, outputs in pairwise(channels):
            convolution = nn.Conv2d(inputs, outputs, 3, bias=False)
            layers += [convolution, nn.BatchNorm2d(outputs), nn.ReLU(inplace=True)]
        self.features = nn.Sequential(*layers)
        padded = (sides[0] + 2 * rows, sides[1] + 2 * columns)
        pooled = (ceil((side // 2 - 2) / 2) for side in padded)
        area = prod(side - 2 * (len(channels) - 1) for side in pooled)
        self.hidden = nn.Linear(channels[-1] * area, 128, bias=False)
        self.norm = nn.BatchNorm1d(128)
        self.output = nn.Linear(128, classes)

    def forward(self, images: Tensor) -> Tensor:
        # Flattened with the channels last, which is how the values already lie in memory.
        features = self.features(images).permute(0, 2, 3, 1).flatten(1)
        logits: Tensor = self.output(relu(self.norm(self.hidden(features))))
        return logits


class LeNet(nn.Module):
    SMALLEST_SIDE = 16

    def __init__(self, input_shape: tuple[int, ...] = _MNIST, classes: int = 10) -> None:
        super().__init__()
        channels, *sides = input_shape
        self.conv1 = nn.Conv2d(channels, 20, kernel_size=5)
        self.conv2 = nn.Conv2d(20, 50, kernel_size=5)
        self.fc1 = nn.Linear(50 * prod(side // 4 - 3 for side in sides), 500)
        self.fc2 = nn.Linear(500, classes)

    def forward(self, images: Tensor) -> Tensor:
        features = images
        for convolution in (self.conv1, self.conv2):
            features = relu(max_pool2d(convolution(features), 2))
        logits: Tensor = self.fc2(relu(self.fc1(features.flatten(1))))
        return logits


class ConvNet(nn.Module):
    SMALLEST_SIDE = 4

    def __init__(self, input_shape: tuple[int, ...] = _MNIST, classes: int = 10) -> None:
        super().__init__()
        channels, *sides = input_shape
        self.layer1 = self._stage(channels, 16)
        self.layer2 = self._stage(16, 32)
        self.fc = nn.Linear(32 * prod(side // 4 for side in sides), classes)

    @staticmethod
    def _stage(inputs: int, outputs: int) -> nn.Module:
        convolution = nn.Conv2d(inputs, outputs, 5, padding=2)
        return nn.Sequential(convolution, nn.BatchNorm2d(outputs), nn.MaxPool2d(2), nn.ReLU())

    def forward(self, images: Tensor) -> Tensor:
        logits: Tensor = self.fc(self.layer2(self.layer1(images)).flatten(1))
        return logits


class Cnn(nn.Module):
    SMALLEST_SIDE = 6

    def __init__(self, input_shape: tuple[int, ...] = _MNIST, classes: int = 10) -> None:
        super().__init__()
        channels, *sides = input_shape
        self.conv1 = nn.Conv2d(channels, 32, kernel_size=3)
        self.conv2 = nn.Conv2d(32, 64, kernel_size=3)
        self.fc1 = nn.Linear(64 * prod(side // 2 - 2 for side in sides), 128)
        self.fc2 = nn.Linear(128, classes)

    def forward(self, images: Tensor) -> Tensor:
        features = relu(max_pool2d(self.conv2(relu(self.conv1(images), inplace=True)), 2))
        hidden = relu(self.fc1(dropout2d(features, 0.25, self.training).flatten(1)))
        logits: Tensor = self.fc2(dropout(hidden, 0.5, self.training))
        return logits


BuiltIn = Fast | LeNet | ConvNet | Cnn
