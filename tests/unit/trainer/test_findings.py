"""Worker 0's findings, from the made-up usage of two workers with two ranks each."""

import random

import pytest

from mnist_supervisor.health.findings import Findings
from mnist_supervisor.health.usage import Memory, RankUsage, WorkerUsage
from tests.unit.trainer.configs import pod_config

GIB, MIB = 1 << 30, 1 << 20


class Run:
    """Its ranks wait for the slowest in each step."""

    def __init__(self, **fields):
        self.findings, self.now, self._chance = Findings(pod_config(**fields)), 0.0, random.Random(0)
        self.ranks = [RankUsage(rank, loader_workers=0) for rank in range(4)]
        self.workers = [{"node": f"gpu-{each}", "cores": 8, "throttled": 0} for each in range(2)]
        self.seconds_left = None

    def train(self, seconds, *, data=None, compute=None, meets=True, each_window=lambda: None):
        for _ in range(round(seconds / 0.6)):
            own = [
                (
                    (data or {}).get(rank, 0.001),
                    (compute or {}).get(rank, 0.05) * self._chance.uniform(0.97, 1.03),
                )
                for rank in range(4)
            ]
            longest = max(map(sum, own)) + 0.005
            steps = max(1, round(0.6 / longest))
            for rank, (reading, computing) in enumerate(own):
                waiting = (longest - reading - computing) * meets
                self.add(
                    rank, steps=steps, data=steps * reading, compute=steps * computing, peers=steps * waiting
                )
            self.now += steps * longest
            each_window()
            self.tell()
        return self

    def add(self, rank, **more):
        old = self.ranks[rank]
        self.ranks[rank] = old._replace(**{name: getattr(old, name) + each for name, each in more.items()})

    def tell(self):
        usages = {
            worker: WorkerUsage(worker, tuple(self.ranks[2 * worker : 2 * worker + 2]), **fields)
            for worker, fields in enumerate(self.workers)
        }
        self.findings.add(self.now, usages, self.seconds_left)

    @property
    def only(self):
        [finding] = self.findings.current
        return finding


def test_healthy_run_is_not_judged_at_first_and_then_has_no_findings():
    run = Run().train(3)
    assert run.findings.current is None
    assert run.train(60).findings.current == []
    assert [(each.rank, each.node) for each in run.findings.rank_times()][1:3] == [(1, "gpu-0"), (2, "gpu-1")]


def test_straggler_is_named_with_its_node_and_cost_and_goes_when_it_is_mended():
    run = Run().train(30).train(15, compute={3: 0.07})
    assert (run.only.kind, run.only.rank, run.only.node) == ("Straggler", 3, "gpu-1")
    assert run.only.message == "rank 3 on gpu-1 computes 1.4 times as long as the others, which wait for it"
    assert run.only.share == pytest.approx(0.02 / 0.076, abs=0.02)
    assert run.train(15).findings.current == []
    assert run.findings.of_the_whole_round()[0].message.startswith("for a while, rank 3")
    assert run.train(300).findings.of_the_whole_round() == []


def test_whole_worker_that_is_slow_is_one_finding():
    assert Run().train(10, compute={2: 0.07, 3: 0.07}).only.node == "gpu-1"


def test_stragglers_slow_data_is_told_from_slow_input_on_all_ranks():
    one = Run().train(10, data={1: 0.03}).only
    assert (one.kind, one.rank, "waits 30 ms a step for its data" in one.message) == ("Straggler", 1, True)
    every = Run().train(10, data=dict.fromkeys(range(4), 0.05)).only
    assert (every.kind, every.rank, every.share) == ("SlowInput", None, pytest.approx(0.47, abs=0.02))
    assert "num_workers=0, and each rank has 4 cores" in every.message
    assert every.remedy.endswith("to about 4")


@pytest.mark.parametrize(
    "training",
    [
        {"compute": {1: 0.052}},
        {"compute": {1: 0.1}, "meets": False},
        {"data": dict.fromkeys(range(4), 0.0015), "compute": dict.fromkeys(range(4), 0.0005)},
    ],
    ids=["hardly slower", "nobody waits for it", "steps too short for workers to help"],
)
def test_what_mending_would_not_help_is_no_finding(training):
    assert Run().train(30, **training).findings.current == []


def test_long_steps_on_one_rank_now_and_then_are_no_finding():
    run = Run()
    for _ in range(10):
        assert not run.train(2).train(0.6, compute={0: 100}).findings.current
    assert run.findings.of_the_whole_round() == []


@pytest.mark.parametrize(("queued", "kinds"), [(0.3, ["CpuThrottled"]), (0.001, ["Straggler"])])
def test_cpu_limit_is_the_cause_of_a_straggler_only_if_it_holds_up_the_rank_itself(queued, kinds):
    def throttle():
        run.workers[1]["throttled"] += 0.3
        run.add(2, queued=queued)
        run.add(3, queued=0.001)

    run = Run()
    run.train(10, compute={2: 0.1}, each_window=throttle)
    assert [(each.kind, each.node) for each in run.findings.current] == [(kind, "gpu-1") for kind in kinds]


def test_frequent_saves_are_a_finding_and_one_long_snapshot_is_not():
    def save(seconds):
        run.add(0, saving=seconds)
        run.now += seconds

    run = Run().train(5)
    save(20)
    assert run.train(10).findings.current == []
    run.train(10, each_window=lambda: save(0.2))
    assert (run.only.kind, run.only.share) == ("SlowSaving", pytest.approx(0.25, abs=0.02))


@pytest.mark.parametrize(
    ("storing", "every", "words"),
    [(5, 60, None), (5, 6, "one is due every 6 s"), (13, 60, "grace period of 15")],
)
def test_slow_storage_is_a_risk(storing, every, words):
    run = Run(checkpoint={"everySeconds": every})
    run.workers[1]["storing"] = storing
    found = run.train(10).findings.current
    assert [(each.kind, each.share, words in each.message) for each in found] == [
        ("SlowSaving", 0, True)
    ] * bool(words)


def with_memory(used, seconds, seconds_left=None):
    def read():
        run.workers[1]["memory"] = Memory(int(used(run.now)), int(8 * GIB - used(run.now)), 8 * GIB)

    run = Run()
    run.seconds_left = seconds_left
    return run.train(seconds, each_window=read).findings.current


@pytest.mark.parametrize(
    ("rate", "seconds", "words"),
    [(20 * MIB, 20, "limit of 8.0 GiB in about 6 min"), (MIB / 4, 2000, "in about 8 hours")],
)
def test_leak_is_found_with_when_it_reaches_the_limit(rate, seconds, words):
    [finding] = with_memory(lambda now: GIB / 2 + rate * now + 50 * MIB * (now % 2 < 0.6), seconds)
    assert (finding.kind, finding.node, words in finding.message) == ("MemoryGrowth", "gpu-1", True), finding


@pytest.mark.parametrize(
    ("used", "seconds_left"),
    [
        (lambda now: GIB * (1 + (now > 1990)), None),
        (lambda now: GIB + 100 * MIB * min(now, 30), None),
        (lambda now: GIB + now * MIB / 4, 600),
    ],
    ids=["one jump", "a cache that is full", "the run ends long before"],
)
def test_other_growth_is_no_leak(used, seconds_left):
    assert with_memory(used, 2000, seconds_left) == []


def test_shared_memory_that_is_nearly_full_is_a_risk():
    run = Run()
    run.workers[1]["memory"] = Memory(shared_size=64 * MIB, shared_free=3 * MIB)
    assert run.train(10).only.message.startswith("/dev/shm of rank 2 on gpu-1 has 3 MiB of 64 MiB left")
