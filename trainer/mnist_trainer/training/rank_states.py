"""Carries each rank's buffers and extra state into a checkpoint, and back to that rank."""

from torch import nn

from mnist_trainer.engines.engine import cpu_copies
from mnist_trainer.models import own_state
from mnist_trainer.models.own_state import OwnState
from mnist_trainer.training.checkpoints import weights_digest
from mnist_trainer.training.group import Group


def collect(network: nn.Module, group: Group) -> list[OwnState]:
    """Every rank must call it. Rank 0 gets all of its own, and of each other rank what differs from that."""
    own = cpu_copies(own_state.read(network))
    if group.world_size == 1:
        return [own]
    digests = {name: weights_digest({name: value}) for name, value in own.items()}
    first = group.share(digests)
    differing = {name: value for name, value in own.items() if digests[name] != first.get(name)}
    return [own, *group.gather(differing)[1:]]


def restore(network: nn.Module, saved: list[OwnState], rank: int) -> None:
    """A rank that the run did not have yet gets rank 0's."""
    if saved:
        own_state.write(network, saved[0] | saved[rank if rank < len(saved) else 0])
