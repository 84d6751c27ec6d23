import pytest

from mnist_supervisor.health.watchdog import RankSample, Watchdog
from tests.unit.trainer.configs import pod_config


def watch(
    *,
    stages=("Training",) * 4,
    busy=(),
    working=(),
    frozen=(),
    calls=("",) * 4,
    stepping=False,
    silent=False,
    times=range(60),
):
    """When the first stall is found, and the stall. Nothing changes but what the arguments allow."""
    watchdog = Watchdog(pod_config())
    for now in times:
        ranks = [
            RankSample(
                rank, stage, 7 + now * stepping, 0 if rank in frozen else now, rank not in busy
            )._replace(activity=now * (rank in working), awaited=calls[rank])
            for rank, stage in enumerate(stages)
        ]
        if stall := watchdog.check(now, ranks, {1: 0 if silent else now}):
            return now, stall
    return None


@pytest.mark.parametrize(
    ("scene", "culprit", "words"),
    [
        ({"busy": [3]}, 1, "worker 1 (rank 3) has finished no step for 10 s after step 7"),
        ({"frozen": [1], "busy": [2]}, 0, "worker 0 (rank 1) has been frozen"),
        ({"frozen": [2], "stages": ["Saving"] * 4}, 1, "(rank 2) has been frozen"),
        ({"frozen": [2], "stages": ["Starting"] * 4}, 1, "(rank 2) has been frozen"),
        ({"silent": True, "frozen": [2, 3]}, 1, "frozen or cut off"),
        ({}, None, "check the network"),
        ({"stages": ["Evaluating"] * 4}, None, "check the network"),
        ({"calls": ["barrier at a.py:1"] * 4}, None, "check the network"),
        (
            {"calls": ["one", "one", "two", "one"]},
            None,
            "collectives for 10 s (rank 0 in one, rank 2 in two)",
        ),
        ({"calls": ["one", "two", "", "one"], "busy": [1, 2]}, 1, "(rank 2) has finished no step"),
        ({"stages": ["Starting"] * 4, "busy": [2]}, 1, "(rank 2) has shown no work for 10 s while loading"),
        ({"stages": ["Preparing"] * 4, "busy": [0]}, 0, "while preparing"),
        ({"stages": ["Evaluating"] * 4, "busy": [2]}, 1, "while evaluating"),
        ({"stages": ["Saving", "Training", "Training", "Training"], "busy": [0]}, 0, "while saving"),
    ],
)
def test_stall_is_found_on_time_and_blamed_on_the_rank_that_stopped(scene, culprit, words):
    when, stall = watch(**scene)
    assert (when, stall.culprit) == (10, culprit)
    assert words in stall.message


@pytest.mark.parametrize(
    "scene",
    [
        {"stepping": True},
        {"stages": ["Preparing"] * 4},
        {"stages": ["Evaluating"] * 4, "busy": [2], "working": [2]},
        {"stages": ["Saving", "Training", "Training", "Training"], "busy": [0], "working": [0]},
        {"stages": ["Saving"], "busy": [0]},
        {"times": [0, 1, 3600, 3601], "frozen": [0, 1], "silent": True},
    ],
    ids=[
        "training",
        "slow start",
        "slow evaluation",
        "slow save",
        "its peers are out of sight",
        "the whole machine slept",
    ],
)
def test_no_stall(scene):
    assert watch(**scene) is None


def test_other_work_is_no_stall_and_the_rank_that_is_a_collective_behind_is_blamed():
    watchdog = Watchdog(pod_config())
    for now in range(41):  # on a GPU no rank can tell that it waits
        ranks = [
            RankSample(rank, "Training", 7, now, False, min(now, 30), 9 - (rank == 2)) for rank in range(4)
        ]
        stall = watchdog.check(now, ranks, {})
        assert (stall is None) == (now < 40)
    assert "(rank 2) has finished no step" in stall.message


def test_ranks_that_never_finish_connecting_are_found_after_the_start_timeout():
    when, stall = watch(stages=["Starting"] * 4, times=range(1000))
    assert (when, "NCCL_DEBUG" in stall.message) == (900, True)
    assert watch(stages=["Preparing"] * 4, busy=[0], working=[0], times=range(1000)) is None
