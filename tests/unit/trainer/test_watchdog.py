import json

import pytest

from mnist_supervisor.health.evidence import Group, RankSample
from mnist_supervisor.health.watchdog import Watchdog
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
            RankSample(rank, "Training", 7, now, False, min(now, 30), (Group("0", 9 - (rank == 2)),))
            for rank in range(4)
        ]
        stall = watchdog.check(now, ranks, {})
        assert (stall is None) == (now < 40)
    assert "(rank 2) has finished no step" in stall.message


def test_ranks_that_never_finish_connecting_are_found_after_the_start_timeout():
    when, stall = watch(stages=["Starting"] * 4, times=range(1000))
    assert (when, "NCCL_DEBUG" in stall.message) == (900, True)
    assert watch(stages=["Preparing"] * 4, busy=[0], working=[0], times=range(1000)) is None


FOREVER = 1e9
WAITS = {"waiting": True, "awaited": "barrier at a.py:1", "groups": (Group("0", 8, 8, "barrier"),)}
ABSENT = {"groups": (Group("0", 7),)}
STUCK = ABSENT | {"stuck_for": FOREVER}
ON_GPU = {"awaits_gpu": True}
UNSTEPPED = {"stage": "Starting", "step": 0, "opaque": True}


def ahead_in(key):
    return {"groups": tuple(Group(each, 7 + (each == key)) for each in "01")}


def in_call(name):
    return {"groups": (Group("0", 8, 8, name),)}


def judge(odd, others, *, recovery=None, pause=0, watchdog=None, until=1000):
    """After a `pause` and a step, rank 2 stays as `odd` says, and the rest as `others` does."""
    watchdog = watchdog or Watchdog(pod_config(recovery=recovery or {}))
    for now in range(-pause - 2, until):
        healthy = RankSample(0, "Training", 7, now, False)
        ranks = [healthy._replace(rank=rank, step=5 + (now > -pause - 2)) for rank in range(4)]
        if now >= 0:
            changes = [odd if rank == 2 else others for rank in range(4)]
            ranks = [
                healthy._replace(rank=rank, **{k: v(now) if callable(v) else v for k, v in each.items()})
                for rank, each in enumerate(changes)
            ]
        sent = [RankSample.parse(each) for each in json.loads(json.dumps(ranks))]
        if stall := watchdog.check(now, sent, {1: now}):
            return now, stall
    return None, None


CERTAIN = {
    "stopped": ({"stopped": True, "heartbeat": 0}, WAITS, 1, "(rank 2) has been frozen"),
    "stopped while others work": ({"stopped": True, "heartbeat": 0}, {"activity": int}, 1, "frozen"),
    "stopped child": (ABSENT | {"stopped_child": "9 (pt_data_worker)"}, WAITS, 1, "(rank 2) has"),
    "lock": (STUCK, WAITS, 1, "after step 7, and its peers wait for it in barrier"),
    "sleep beyond the timeout": (ABSENT | {"stuck_for": lambda now: 600 - now}, WAITS, 1, "(rank 2)"),
    "lock, with peers on GPUs": (STUCK, ON_GPU | in_call("all_gather"), 1, "for it in all_gather"),
    "circle": (WAITS | ahead_in("1"), WAITS | ahead_in("0"), None, "different collectives"),
    "circle on GPUs": (ON_GPU | ahead_in("1"), ON_GPU | ahead_in("0"), None, "different collectives"),
    "other call on GPUs": (
        ON_GPU | in_call("broadcast"),
        ON_GPU | in_call("all_reduce"),
        None,
        "(rank 0 in all_reduce of group 0, rank 2 in broadcast of group 0)",
    ),
}


@pytest.mark.parametrize("name", CERTAIN)
@pytest.mark.parametrize(("stated", "seconds"), [(None, 15), (300, 300), (100, 100)])
def test_certain_hang_is_ended_early_unless_a_timeout_is_set(name, stated, seconds):
    odd, others, culprit, words = CERTAIN[name]
    when, stall = judge(odd, others, recovery={"stallTimeoutSeconds": stated})
    assert (when, stall.culprit) == (seconds, culprit)
    assert words in stall.message
    assert f"for {seconds} s" in stall.message


UNCERTAIN = {
    "a download, or polling": (ABSENT, WAITS, 1),
    "a sleep that ends in time": (ABSENT | {"stuck_for": lambda now: max(0, 290 - now)}, WAITS, 1),
    "stuck only for moments": (ABSENT | {"stuck_for": lambda now: FOREVER * (now % 4 > 0)}, WAITS, 1),
    "stopped only for moments": (ABSENT | {"stopped": lambda now: now % 10 > 0}, WAITS, 1),
    "in a debugger": (ABSENT | {"heartbeat": 0}, WAITS, 1),
    "nobody waits for it": (STUCK, ABSENT, 0),
    "one collective from two lines": (WAITS | {"awaited": "barrier at a.py:9"}, WAITS, None),
    "a long kernel": (ON_GPU | ABSENT, ON_GPU | in_call("all_reduce"), 1),
    "peers that their GPUs keep from saying more": ({}, ON_GPU, 1),
    "a dead network, and a rank that its GPU keeps silent": (ON_GPU, WAITS, None),
    "all GPUs in one collective": (ON_GPU | in_call("all_reduce"), ON_GPU | in_call("all_reduce"), None),
}


@pytest.mark.parametrize("name", UNCERTAIN)
def test_anything_else_waits_for_the_timeout(name):
    odd, others, culprit = UNCERTAIN[name]
    when, stall = judge(odd, others)
    assert (when, stall.culprit) == (300, culprit)


def test_last_stir_of_a_hang_does_not_make_it_a_usual_pause():
    assert judge(STUCK | {"activity": lambda now: now >= 8}, WAITS)[0] == 8 + 15


def test_work_anywhere_excuses_a_stuck_rank():
    assert judge(STUCK | {"activity": lambda now: now // 10}, WAITS) == (None, None)


@pytest.mark.parametrize(("pause", "seconds"), [(2, 15), (20, 100), (200, 300)])
def test_run_that_has_paused_before_gets_longer(pause, seconds):
    assert judge(STUCK, WAITS, pause=pause)[0] == seconds


@pytest.mark.parametrize(
    ("odd", "recovery", "seconds"),
    [
        (STUCK, {}, 15),
        (ABSENT, {}, 900),
        (ABSENT | {"stuck_for": lambda now: max(0, 600 - now)}, {}, 900),
        (STUCK, {"startTimeoutSeconds": 500}, 500),
    ],
)
def test_hang_before_the_first_step_names_the_rank(odd, recovery, seconds):
    when, stall = judge(odd | UNSTEPPED, WAITS | UNSTEPPED, recovery=recovery)
    assert (when, stall.culprit, "(rank 2)" in stall.message) == (seconds, 1, True)


@pytest.mark.parametrize(
    ("odd", "others", "expected"),
    [
        (ABSENT, ON_GPU | in_call("all_reduce"), ({0, 1, 3}, "for worker 1 (rank 2) in all_reduce", 1)),
        (ON_GPU | ABSENT, ON_GPU | in_call("gather"), ({0, 1, 3}, "for worker 1 (rank 2) in gather", 1)),
        (ON_GPU | ABSENT, ON_GPU | ABSENT, ({0, 1, 2, 3}, "for its peers", None)),
        (ABSENT, ABSENT, None),
        ({"step": int}, WAITS | {"step": int}, None),
    ],
)
def test_ranks_that_wait_are_known_before_any_timeout(odd, others, expected):
    judge(odd, others, watchdog=(watchdog := Watchdog(pod_config())), until=5)
    assert watchdog.hold_up == expected
