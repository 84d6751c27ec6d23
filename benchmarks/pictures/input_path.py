"""Prints the images a second from files to normalised batches: ours, and then ImageFolder's."""

import os
import sys
import time
from collections.abc import Callable

import torch
from torch import nn
from torch.utils.data import DataLoader
from torchvision import datasets, transforms

from mnist_api.recipe import Augmentation, Data
from mnist_supervisor import host
from mnist_trainer.data.dataset import Needs
from mnist_trainer.data.load import load_data
from mnist_trainer.data.order import SampleOrder
from mnist_trainer.data.streaming.batches import StreamedBatches
from mnist_trainer.models.classifier import Classifier

_BATCH, _SIDE, _AREA = 32, 224, 0.35
_MEAN, _STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def _ours(folder: str) -> Callable[[int], int]:
    options = Data(path=folder, image_size=[_SIDE, _SIDE], test_fraction=0.0001)
    data = load_data(options, needs=Needs(streaming=True))
    order = SampleOrder(images=len(data.train), batch_size=_BATCH, epochs=99, max_steps=None, seed=0)
    changes = Augmentation(horizontal_flip=True, random_crop=_AREA)
    cpu = torch.device("cpu")
    batches = StreamedBatches(
        data, order, device=cpu, rank=0, world_size=1, accumulation=1, augmentation=changes
    )
    normalise = Classifier(
        nn.Identity(), classes=0, precision="fp32", channels_last=True, mean=_MEAN, std=_STD
    )

    def epoch(number: int) -> int:
        steps = range(number * order.steps_per_epoch, (number + 1) * order.steps_per_epoch)
        return sum(len(normalise(batch.images)) for step in steps for batch in batches.train(step))

    return epoch


def _theirs(folder: str) -> Callable[[int], int]:
    steps = [
        transforms.RandomResizedCrop(_SIDE, (_AREA, 1)),
        transforms.RandomHorizontalFlip(),
        transforms.ToTensor(),
        transforms.Normalize(_MEAN, _STD),
    ]
    pictures = datasets.ImageFolder(folder, transforms.Compose(steps))
    loader = DataLoader(pictures, _BATCH, shuffle=True, num_workers=_cores(), persistent_workers=True)
    return lambda _: sum(len(images) for images, _ in loader)


def _cores() -> int:
    return len(os.sched_getaffinity(0))


def main() -> None:
    folder, epochs = sys.argv[1], int(sys.argv[2])
    host.keep_freed_memory()  # as in a rank; both sides have it
    torch.set_num_threads(_cores())
    contenders = _ours(folder), _theirs(folder)
    torch.set_num_threads(1)  # idle threads would spin on the cores that decode
    rates = []
    for number in range(epochs):  # by turns, so that a slow spell of the machine hits both
        for epoch in contenders:
            began = time.perf_counter()
            rates.append(epoch(number) / (time.perf_counter() - began))
    print(*rates)


if __name__ == "__main__":
    main()
