import numpy as np
import pytest
import torch
from torch import nn

from mnist_api.failure import TrainingError
from mnist_trainer.engines.engine import cpu_copies
from mnist_trainer.models import own_state
from mnist_trainer.training import rank_states
from mnist_trainer.training.checkpoints import weights_digest


class OnlyGets(nn.Linear):
    def __init__(self, extra=None):
        super().__init__(1, 1)
        self.extra = extra
        self.register_buffer("late", None)
        self.register_buffer("growing", torch.zeros(0), persistent=False)

    def get_extra_state(self):
        return self.extra


class Keeps(OnlyGets):
    def set_extra_state(self, state):
        self.extra = state


def test_pass_without_trace_undoes_new_and_reshaped_buffers_and_extra_state():
    model = nn.Sequential(Keeps({"seen": []}))
    with own_state.without_trace(model):
        model[0].late, model[0].growing = torch.ones(2), torch.ones(3)
        model[0].extra["seen"].append(1)
    assert (model[0].late, model[0].growing.shape, model[0].extra) == (None, (0,), {"seen": []})


@pytest.mark.parametrize(("rank", "extra"), [(0, "first"), (1, "second"), (2, "first")])
def test_each_rank_gets_its_own_and_a_new_one_that_of_rank_0(rank, extra):
    model = Keeps()
    saved = [{"_extra_state": "first", "growing": torch.ones(2)}, {"_extra_state": "second"}]
    rank_states.restore(model, saved, rank)
    assert (model.extra, model.growing.tolist()) == (extra, [1, 1])


@pytest.mark.parametrize(
    ("model", "words"),
    [
        (OnlyGets(), "no set_extra_state"),
        (Keeps({"counts": np.zeros(2)}), "_extra_state holds an object"),
        (Keeps(lambda: None), "_extra_state holds an object"),
    ],
)
def test_state_that_could_not_be_loaded_is_refused(model, words):
    with pytest.raises(TrainingError, match=words):
        cpu_copies(own_state.read(model))


def test_digest_tells_extra_states_apart():
    hidden = torch.zeros(5000).index_fill(0, torch.tensor(2500), 1)  # where a tensor's repr leaves out
    extras = [
        None,
        1,
        {"a": 1},
        {"b": 1},
        {"a": [torch.zeros(5000)]},
        {"a": [hidden]},
        torch.eye(2).to_sparse(),
    ]
    digests = [weights_digest(cpu_copies({"_extra_state": extra})) for extra in extras * 2]
    assert len(set(digests)) == len(extras)
