"""What makes a user's model quicker without a change to it: the layout of its tensors, and the compiler."""

import logging
import threading
import time
from collections.abc import Callable, Iterable

import torch
from torch import nn

from mnist_api.failure import invalid_config
from mnist_api.worker import one_line
from mnist_trainer.data.batches import Batch
from mnist_trainer.models.classifier import Classifier, weighted_loss
from mnist_trainer.models.own_state import without_trace

log = logging.getLogger(__name__)
_TOLERANCE = 0.02  # of the largest logit: far above rounding, and far below a mix-up of values


def try_channels_last(classifier: Classifier, batch: Batch, *, with_parameters: bool) -> None:
    """Convolutions are quicker so. It stays only if the model works alike, as `x.view()` may not."""
    if classifier.channels_last or not any(isinstance(each, nn.Conv2d) for each in classifier.modules()):
        return
    parameters = [(each, each.data) for each in classifier.parameters()]
    buffers = [(each, dict(each._buffers)) for each in classifier.modules()]
    # Not the rank's own images, so that all ranks and starts decide alike.
    noise = torch.randint(256, (2, *batch.images.shape[1:]), generator=torch.Generator().manual_seed(0))
    batch = resized(batch, 2)._replace(images=noise.to(batch.images))
    devices = [batch.images.device] * batch.images.is_cuda
    with without_trace(classifier):
        try:
            with torch.no_grad(), torch.random.fork_rng(devices):
                expected = classifier.eval()(batch.images)
            classifier.channels_last = True
            if with_parameters:
                classifier.to(memory_format=torch.channels_last)
            with torch.no_grad(), torch.random.fork_rng(devices):
                difference = (classifier(batch.images) - expected).abs().max()
            weighted_loss(classifier.train()(batch.images), batch).backward()
            classifier.channels_last = bool(difference <= _TOLERANCE * expected.abs().max())
        except Exception:  # a fault that is not the layout's shows again in the first step
            classifier.channels_last = False
        classifier.train().zero_grad()
        if not classifier.channels_last:
            for parameter, data in parameters:
                parameter.data = data
            for module, own in buffers:
                module._buffers.update(own)


def compile_model(
    classifier: Classifier,
    batch: Batch,
    sizes: Iterable[int],
    *,
    heartbeat: Callable[[], None],
    seconds: float,
) -> None:
    """Now, before steps are watched. For up to `seconds`, `heartbeat` shows the watchdog this work."""
    done, began = threading.Event(), time.monotonic()

    def show_work() -> None:
        while not done.wait(1) and time.monotonic() < began + seconds:
            heartbeat()

    threading.Thread(target=show_work, daemon=True).start()
    classifier.compile_for(sizes := sorted(sizes))
    try:
        for size in sizes:
            with without_trace(classifier):
                weighted_loss(classifier(resized(batch, size).images), resized(batch, size)).backward()
    except Exception as error:  # the model has just run without it
        cause = one_line(str(error), 300)
        raise invalid_config(f"torch.compile fails on the model ({cause}): remove recipe.compile") from None
    finally:
        done.set()
    log.info("compiled the model in %.1f s", time.monotonic() - began)


def resized(batch: Batch, size: int) -> Batch:
    rows = torch.arange(size, device=batch.labels.device) % len(batch.labels)
    return batch._replace(images=batch.images[rows], labels=batch.labels[rows])
