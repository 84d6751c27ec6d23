"""Scores the model on every test or validation image exactly once, split across the ranks."""

import time
from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from mnist_trainer.data.batches import Batch
from mnist_trainer.data.dataset import Split, invalid_data
from mnist_trainer.engines.engine import Engine
from mnist_trainer.models.classifier import Classifier
from mnist_trainer.results.scores import confuse, macro_f1
from mnist_trainer.training.device import full_precision
from mnist_trainer.training.group import Group

_SECONDS_BETWEEN = 0.25
_GROWTH = 8  # before the first wait, a GPU's batches look quicker than they are


class Evaluation(NamedTuple):
    loss: float
    accuracy: float
    macro_f1: float
    answers: Tensor
    """For each image, the class and its probability. The class is -1 if the picture was skipped."""


@torch.no_grad()
def evaluate(
    engine: Engine, classifier: Classifier, group: Group, batches: Iterable[Batch], split: Split
) -> Evaluation | None:
    """None if a rank is asked to stop: a grace period can be short."""
    group.share_in_place(list(classifier.buffers()))  # rank 0's are the ones in model.pt
    modes = {module: module.training for module in classifier.modules()}
    classifier.eval()
    sums = torch.zeros(2, dtype=torch.float64, device=group.device)
    answers = torch.zeros(len(split), 2, device=group.device)
    own_images, stops, next_sync, began = 0, 0.0, 1, time.monotonic()
    with full_precision(group.device):
        for number, batch in enumerate(batches, 1):
            logits = engine.predict(batch.images)
            if batch.weight > 0:
                classes, own_images = logits.argmax(1), own_images + len(batch.labels)
                scores = cross_entropy(logits, batch.labels, reduction="sum"), (classes == batch.labels).sum()
                sums += torch.stack(scores)
                if batch.positions is not None:
                    positions = batch.positions.to(group.device, non_blocking=True)
                    answers[positions] = torch.stack([classes + 1, logits.softmax(1).amax(1)], 1)
            group.shared.activity += 1
            if number == next_sync:  # the host waits for the device only here, as often as rank 0 says
                fitting = (group.rank == 0) * _SECONDS_BETWEEN * number / (time.monotonic() - began + 1e-9)
                stops, more = group.sum(group.on_device(group.shared.stop_requested, fitting))
                next_sync += max(1, min(int(more), _GROWTH * number))
                if stops:
                    break
    for module, training in modes.items():
        module.training = training
    if stops:
        return None
    loss, correct, images = group.sum(torch.cat([sums, group.on_device(own_images)]))
    if not images:
        raise invalid_data("none of the pictures to score the model on can be read: mend them")
    answers = group.sum_on_host(answers) - torch.tensor([1, 0])
    confusion = confuse(split.labels, answers[:, 0].long().numpy())
    return Evaluation(loss / images, correct / images, macro_f1(confusion), answers)
