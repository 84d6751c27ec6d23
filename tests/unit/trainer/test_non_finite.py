"""When a rank says that it has diverged, and what worker 0 makes of that."""

import math
from dataclasses import replace

import pytest
import torch

from mnist_api.findings import NonFinite
from mnist_runtime import divergence
from mnist_runtime.divergence import DivergenceCheck
from mnist_runtime.state import SharedRankState
from mnist_supervisor.health.evidence import RankSample
from mnist_supervisor.health.non_finite import NonFiniteWatch, suspect_step
from mnist_supervisor.health.restart_policy import failed_round
from tests.unit.trainer.configs import pod_config


class Rank:
    def __init__(self, *, strict, first=1.0):
        self.shared, self.weight = SharedRankState.blank(), torch.tensor([first, 1.0], requires_grad=True)
        self.check, self.optimizer = DivergenceCheck(self.shared), torch.optim.Adam([self.weight])
        self.check.begin_loop([self.optimizer], [])
        self.check.is_strict = strict

    def step(self, factor=1.0, *, skips=False):
        self.shared.step += 1
        self.optimizer.zero_grad()
        (loss := self.weight[1] * factor).backward()
        if not loss.isfinite():
            self.check.see_own_loss(loss, self.shared.step)
        if not skips:
            self.optimizer.step()
            self.check.updated[0] = lambda: self.optimizer
        return self.check.after_step()


def test_skipped_step_is_no_fault_and_a_taken_one_is():
    rank = Rank(strict=True)
    assert (rank.step(math.nan, skips=True), rank.step(), rank.check.before_keeping()) == (None,) * 3
    assert rank.step(math.nan) == (3, "the loss is nan")
    assert rank.shared.non_finite_step == 3


@pytest.mark.parametrize("spoiled", ["weight", "moment"])
def test_state_that_no_loss_has_shown_yet_is_not_kept(spoiled):
    rank = Rank(strict=True)
    rank.step()
    if spoiled == "weight":
        rank.weight.data[0] = math.inf
    else:
        rank.optimizer.state[rank.weight]["exp_avg"][0] = math.nan
    assert rank.check.before_keeping() == (1, "the weights are not finite")


def test_mask_of_infinities_is_no_fault():
    rank = Rank(strict=True, first=-math.inf)
    assert (rank.step(), rank.check.before_keeping()) == (None, None)


def test_unchanged_script_may_undo_its_divergence_but_not_save_it_or_go_on_for_long(monkeypatch):
    rank = Rank(strict=False)
    assert [rank.step(math.nan) for _ in range(60)] == [None] * 60
    assert rank.check.before_keeping().step == 1
    rank.weight.data.fill_(1)
    rank.optimizer.state.clear()
    assert (rank.step(), rank.check.before_keeping()) == (None, None)
    monkeypatch.setattr(divergence, "_PATIENT_SECONDS", 0)
    assert [rank.step(math.nan) for _ in range(52)][-2:] == [None, (62, "the loss is nan")]


def test_own_save_is_judged_by_what_it_holds_and_by_the_weights():
    rank, spoiled = Rank(strict=False), {"model": [torch.tensor(math.nan)]}
    rank.step()
    assert rank.check.before_own_save(spoiled) is None  # it is data
    rank.step(math.nan)
    assert rank.check.before_own_save({"best": torch.ones(1)}) is None
    assert [rank.check.before_own_save(each).step for each in (spoiled, divergence.UNSEEN)] == [2, 2]


@pytest.mark.parametrize("spoiled", ["running_var", "weight"])
def test_loops_model_is_watched_without_an_optimizer(spoiled):
    model = torch.nn.Sequential(torch.nn.LazyLinear(2), torch.nn.BatchNorm1d(2))
    model.register_buffer("no_score_yet", torch.tensor(math.nan))
    (check := DivergenceCheck(SharedRankState.blank())).begin_loop([], [model])
    assert check.before_keeping() is None
    getattr(model[1], spoiled).data[0] = math.nan
    assert check.before_keeping().what == "the weights are not finite"


@pytest.mark.parametrize(
    ("seed", "is_exact", "rank"), [(5, None, 1), (6, None, None), (6, True, 1), (5, False, None)]
)
def test_rank_is_blamed_only_if_the_second_time_was_the_same(seed, is_exact, rank):
    config = replace(pod_config(), non_finite=NonFinite(step=2, rank=1, seed=5))
    watch = NonFiniteWatch(config, SharedRankState(first_seed=seed))
    watch.is_exact = is_exact
    watch.clear()
    assert (watch.fault.passed, watch.fault.rank, watch.fault.repeated) == (True, rank, bool(rank))


def ranks(*bad_steps, cleared=False):
    return [
        RankSample(rank, "Training", 9, 0, waiting=False, non_finite_step=step, is_cleared=cleared)
        for rank, step in enumerate(bad_steps)
    ]


def decide(bad_steps, last=None, **fields):
    watch = NonFiniteWatch(config := replace(pod_config(**fields), non_finite=last), SharedRankState.blank())
    watch.hear(0, 0, min(filter(None, bad_steps), default=9), "the loss is nan")
    assert watch.check(1, ranks(*bad_steps), str) is None  # the others' word may be on its way
    return watch, config, watch.check(2, ranks(*bad_steps), lambda rank: f"gpu-{rank // 2}")


@pytest.mark.parametrize(
    ("bad_steps", "where", "culprit"),
    [
        ((8, 8, 0, 7), "at step 7, first on rank 3 on gpu-1", 1),
        ((7, 7, 8, 8), "at step 7, on 2 ranks at once", None),
        ((0, 0, 0, 0), "at step 9", None),
    ],
)
def test_first_fault_goes_back_in_place_although_no_restart_is_left(bad_steps, where, culprit):
    _, config, ending = decide(bad_steps)
    assert (ending.reason, ending.message, ending.culprit) == (
        "NonFinite",
        f"the loss is nan {where}",
        culprit,
    )
    assert (config.restarts_left, failed_round(config, 0, ending, stepped=True).reason) == (0, "NonFinite")


def test_without_restarts_in_place_the_operator_takes_over():
    _, config, ending = decide((7, 0, 0, 0), recovery={"inPlace": False})
    assert (ending.reason, failed_round(config, 0, ending, stepped=True)) == ("NonFinite", None)


@pytest.mark.parametrize(
    ("last", "reason", "count"),
    [
        (NonFinite(step=7), "NonFiniteLoss", 1),
        (NonFinite(step=5), "NonFiniteLoss", 1),
        (NonFinite(step=4), "NonFinite", 2),
        (NonFinite(step=3, passed=True), "NonFinite", 2),
        (NonFinite(step=3, passed=True, count=8), "NonFiniteLoss", 8),
    ],
)
def test_fault_fails_the_run_if_it_returns_or_keeps_coming(last, reason, count):
    watch, _, ending = decide((7, 0, 0, 0), last)
    assert (ending.reason, watch.fault.count) == (reason, count)


def test_fault_has_passed_once_every_rank_has_finite_weights_beyond_it():
    watch = NonFiniteWatch(
        config := replace(pod_config(), non_finite=NonFinite(step=2)), SharedRankState.blank()
    )
    rank = Rank(strict=True)
    rank.shared.suspect_step = suspect_step(config)
    assert [(rank.step(), rank.shared.suspect_step)[1] for _ in range(4)] == [4, 4, 4, 0]
    watch.check(0, ranks(0, 0, 0, 0), str)
    assert not watch.fault.passed
    watch.check(1, ranks(0, 0, 0, 0, cleared=True), str)
    assert watch.fault.passed
