"""A script that is stopped and then killed ends with the same bits as undisturbed, whatever its state is."""

import json
import re

import pytest

from tests.local import state_runs

ONE_RANK = [
    "non_persistent_buffers",
    "own_generators",
    "self_of_a_trainer",
    "compiled_optimizer_step",
    "groups_added_later",
    "plain_values_in_state",
    "tied_weights",
    "weight_averaging",
    "optimizer_replaced",
    "optimizer_with_state_outside_its_state_dict",
    "gan_that_clears_gradients_after_its_steps",
    "zeroed_gradients_of_idle_layers",
    "lazy_modules",
    "layers_pruned_and_added",
    "replay_buffer_and_loss_scale",
]
RANKS_THAT_DIFFER = ["tables_that_differ_in_a_few_rows", "pipeline_stages_of_the_same_shape"]
SHARDED = [
    "zero_redundancy_optimizer",
    "fully_sharded_data_parallel",
    *(f"deepspeed_zero_{n}" for n in "123"),
]


@pytest.fixture(scope="module")
def train(preloaded, tmp_path_factory):
    def train(script, ranks=1, **more):
        runs = preloaded(state_runs.train, tmp_path_factory.mktemp("state"), script, ranks, **more)
        assert len(runs["calm"]) == ranks
        assert 0 < runs["result"]["resumedFromStep"] < runs["result"]["steps"]
        return runs

    return train


def assert_exact(runs):
    assert runs["disturbed"] == runs["calm"], runs["log"]
    assert runs["result"]["resume"]["verdict"] in ("Exact", "Unchecked")


@pytest.mark.parametrize("kind", ONE_RANK)
def test_script_resumes_exactly(train, kind):
    assert_exact(train(f"one_rank.py:{kind}"))


@pytest.mark.parametrize("kind", RANKS_THAT_DIFFER)
def test_each_rank_gets_back_its_own_state(train, kind):
    runs = train(f"two_ranks.py:{kind}", ranks=2)
    assert_exact(runs)
    assert runs["calm"][0] != runs["calm"][1]


@pytest.mark.parametrize("kind", SHARDED)
def test_sharded_state_resumes_exactly(train, kind):
    runs = train(f"two_ranks.py:{kind}", ranks=2)
    assert_exact(runs)
    assert runs["result"]["steps"] == 24


def test_zero_redundancy_optimizer_resumes_on_another_number_of_ranks(train):
    runs = train("two_ranks.py:zero_redundancy_optimizer", ranks=2, later_ranks=1)
    calm, resized = (json.loads(runs[name][0]["weights"]) for name in ("calm", "disturbed"))
    assert "saved by 2 ranks" in runs["log"]
    assert resized == pytest.approx(calm, abs=1e-5)


@pytest.fixture(scope="module")
def forgetful(train):
    return train("forgetful.py")


@pytest.mark.parametrize("name", ["model", "scheduler", "ema", "best"])
def test_what_is_left_out_of_state_is_kept(forgetful, name):
    assert forgetful["disturbed"][0][name] == forgetful["calm"][0][name]


def test_best_model_is_not_overwritten_by_a_worse_one(forgetful):
    assert forgetful["disturbed"][0]["best_epoch"] == "0"
    assert forgetful["disturbed"][0]["saved"] == forgetful["calm"][0]["saved"]


def test_log_lists_what_is_kept(forgetful):
    listed = re.search(r"steps\(\) keeps (.*), the loop's variables", forgetful["log"])[1]
    assert set(listed.split(", ")) == {"model", "optimizer", "scheduler", "ema"}


def test_name_given_as_none_is_left_out(train):
    runs = train("one_rank.py:name_given_as_none")
    since_resume = 24 - runs["result"]["resumedFromStep"]
    assert runs["disturbed"] == [{"kept": "24", "left_out": str(since_resume)}]
