"""The real cache, reconciler and planner under random pod events, edits, stale reads and operator deaths."""

import asyncio
import random
from collections import Counter

import pytest

from mnist_operator.cache import WATCHED
from mnist_operator.cluster import ApiKind
from tests.unit.operator.world import Operator, World, attempt_of, has_ended, is_spare

MAX_RESTARTS = 2
FIXED = {"workers": 2}
ELASTIC = {"workers": 4, "minWorkers": 2, "storage": {"s3": {"url": "s3://bucket"}}}


class DeathError(Exception):
    pass


class Invariants:
    def __init__(self, world):
        self.world, self.final, self.attempt = world, None, 0
        self.spent_before = {}

    def __call__(self):
        world, status = self.world, self.world.run["status"]
        assert len({attempt_of(pod) for pod in world.running()}) <= 1, "two live attempts"
        in_place = status.get("restartsInPlace", 0)
        assert in_place <= sum(each.count for each in world.rounds.values()), "a round was counted twice"
        assert status.get("restarts", 0) <= min(MAX_RESTARTS, len(world.crashed_attempts) + in_place), (
            "overcharged"
        )
        for pod in world.running()[:1]:
            attempt = attempt_of(pod)
            creates_no_more_pods = self.spent_before.setdefault(attempt, status.get("restarts", 0))
            assert creates_no_more_pods + world.rounds[attempt].count <= MAX_RESTARTS, (
                "a round past maxRestarts"
            )
        sizes = [
            job["spec"]["completions"] for job in world.objects[ApiKind.JOB].values() if not is_spare(job)
        ]
        assert min(sizes, default=4) >= world.run["spec"].get("minWorkers", 1), "below minWorkers"
        new_attempts = sum(status.get("restartsByCause", {}).values()) - in_place
        assert status.get("attempt", 0) >= max(self.attempt, new_attempts)
        self.attempt = status.get("attempt", 0)
        # Only the generation that the status speaks of may still move.
        settled = status | {
            "observedGeneration": None,
            "conditions": [each | {"observedGeneration": None} for each in status.get("conditions", [])],
        }
        if self.final is None and status.get("phase") in ("Succeeded", "Failed"):
            self.final = settled
        assert self.final in (None, settled), "a change after the end"


def disturb(world, rng):
    running, jobs = world.running(), list(world.objects[ApiKind.JOB].values())
    events = [
        lambda: world.edit(workers=rng.randint(world.run["spec"].get("minWorkers", 1), 4)),
        lambda: world.edit(suspend=rng.random() < 0.3),
        lambda: world.pass_time(rng.choice([1, 10, 60])),
        lambda: world.pass_time(60),
        world.notice_lost_nodes,
    ]
    if "minWorkers" in world.run["spec"]:
        events += [lambda: setattr(world, "room", rng.randint(1, 4)), lambda: world.pass_time(60)] * 3
    if jobs:
        events.append(lambda: rng.choice([world.delete_job, world.orphan_pods])(rng.choice(jobs)))
    if running:
        pod = rng.choice(running)
        events += [
            lambda event=event: event(pod) for event in (world.evict, world.delete_pod, world.lose_node)
        ]
        events += [lambda: world.crash(pod)] * 3 + [lambda: world.crash_rank(pod)] * 3
    rng.choice(events)()


def step(world, rng):
    if rng.random() < 0.12:
        disturb(world, rng)
    elif chores := list(world.chores()):
        rng.choice(chores)()


async def storm(seed, spec):
    rng = random.Random(seed)
    world = World(spec | {"recovery": {"maxRestarts": MAX_RESTARTS, "startTimeoutSeconds": 10**6}})
    world.room = 3 if "minWorkers" in spec else 99
    world.after_change = Invariants(world)
    operators = [Operator(world), Operator(world)]  # as when an old leader has not noticed yet

    def meanwhile():
        if rng.random() < 0.03:
            raise DeathError
        if rng.random() < 0.25:
            step(world, rng)

    world.before_call = meanwhile
    for _ in range(70):
        step(world, rng)
        which = rng.randrange(2)
        for kind in (*WATCHED, ApiKind.NODE):
            operators[which].hear(kind, rng.choice([0, 2, 99]))
        try:
            await operators[which].work()
        except DeathError:
            operators[which] = Operator(world)

    world.before_call = lambda: None
    world.room = 99
    world.edit(suspend=False)
    await calm(world, operators[0])
    return world


async def calm(world, operator):
    for _ in range(15):
        while chores := list(world.chores()):
            chores[0]()
        world.notice_lost_nodes()
        for kind in (*WATCHED, ApiKind.NODE):
            operator.hear(kind, 10**6)
        await operator.work()
        status, running = world.run["status"], world.running()
        if status["phase"] == "Running" and len(running) == world.run["spec"]["workers"]:
            for pod in running:
                world.end(pod, "Completed")
        world.pass_time(45)


@pytest.mark.parametrize(("first_seed", "spec"), [(0, FIXED), (50, FIXED), (100, FIXED), (150, ELASTIC)])
def test_no_order_of_events_breaks_the_promises(first_seed, spec):
    seen = Counter()
    for seed in range(first_seed, first_seed + 50):
        try:
            world = asyncio.run(storm(seed, spec))
            status = world.run["status"]
            assert status["phase"] in ("Succeeded", "Failed"), "the run never ended"
            assert status["phase"] == "Succeeded" or status["restarts"] == MAX_RESTARTS
            assert all(has_ended(pod) or pod["metadata"]["uid"] in world.lost for pod in world.pods())
        except AssertionError as error:
            error.add_note(f"seed {seed}")
            raise
        seen.update([status["phase"], *status["restartsByCause"]])
    # The storms must reach the paths that the promises are about.
    assert set(seen) >= {
        "Succeeded",
        "Failed",
        "Exception",
        "Evicted",
        "Interrupted",
        "NodeLost",
        "SpecChanged",
        "Killed",
    }
    assert ("Resized" in seen) == (spec is ELASTIC)
