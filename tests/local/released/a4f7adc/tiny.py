"""The recipe's model, and its pictures."""

import numpy as np
from PIL import Image
from torch import nn


def net(num_classes, input_shape):
    features = nn.Conv2d(input_shape[0], 4, 3, bias=False), nn.BatchNorm2d(4), nn.AdaptiveAvgPool2d(1)
    return nn.Sequential(*features, nn.Flatten(), nn.Dropout(0.2), nn.Linear(4, num_classes))


def write_pictures(folder):
    """Their tint is their class, but for every seventh. Bitmaps, whose bytes no encoder decides."""
    names = ("red", "green", "blue")
    for split, indices in (("train", range(48)), ("test", range(48, 60))):
        for index in indices:
            pixels = (np.arange(8 * 8 * 3) * (2 * index + 7) % 97).astype(np.uint8).reshape(8, 8, 3)
            pixels[..., (index + (index % 7 == 0)) % 3] += 120
            (home := folder / split / names[index % 3]).mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels).save(home / f"{index}.bmp")
