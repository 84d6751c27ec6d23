"""Large saves beside the loop, restarts that wait for no storage, and snapshots that outlive a worker."""

import re
import signal

import pytest

from mnist_store import newest_checkpoint, open_folder, read_history
from tests.local.processes import script, toy

pytestmark = [pytest.mark.preloaded, pytest.mark.patient]

RARE_SAVES = {"everySeconds": 3600}


def weights(*trainers):
    return sorted(line for each in trainers for line in re.findall(r"rank \d ends with \w+", each.log))


def undisturbed(trainers, spec):
    (run := trainers.local(spec, "--output", "calm")).completes()
    assert len(weights(run)) == spec["workers"]
    return weights(run)


def reaches_a_safe_snapshot(worker):
    """Returns a step before it. A snapshot begins only once the last has its copies."""
    step, seen = worker.passes_step(1), set()

    def has_seen_two(beat):
        seen.add(beat.account and beat.account.lost_seconds.get("Saving"))
        return len(seen - {None}) > 1

    worker.reaches(has_seen_two, "two snapshots")
    return 1 if None not in seen else step


def test_restart_takes_the_shares_from_the_workers_and_stores_them_afterwards(trainers):
    spec = script("large.py", "mask", workers=3, checkpoint=RARE_SAVES)
    workers = trainers.pods(spec, restarts=1, PACE=1)
    step = reaches_a_safe_snapshot(workers[0])
    workers[0].passes_step(workers[0].heartbeat().progress.step + 2)  # the mask has made it drop the first
    workers[1].ranks()[0].kill()
    workers[0].says("restarting in place")
    (trainers.pod_folder / "work/tell").touch()
    resumed, stored = map(int, workers[0].says(r"step (\d+) begins with (\d+) checkpoints").groups())
    assert (resumed >= step, stored) == (True, 0)
    workers[0].reaches(lambda beat: (beat.checkpoint.step or 0) >= step, "the snapshot to be stored")
    (trainers.pod_folder / "work/hurry").touch()
    assert workers[0].completes().resume.verdict in ("Exact", "Unchecked")
    assert weights(*workers) == undisturbed(trainers, spec)
    assert [row.step for row in read_history(open_folder(str(trainers.pod_folder)))] == list(range(1, 31))


TWO_LOOPS = """
import os, pathlib, time, torch, mnist_runtime as run
start, folder = int(os.environ["TORCHELASTIC_RESTART_COUNT"]), pathlib.Path(os.environ["MNIST_OUTPUT_DIR"])
first = {"sum": 0}
for step, number in run.steps(range(4), state={"first": first}):
    first["sum"] += number
second, taken = {"sum": 0}, iter(range(1, 100))
for step, number in run.steps(range(9), state={"second": second, "start": None, "taken": None}):
    second["sum"] += number
    count = next(taken)
    time.sleep(1.1 if start == 0 else 0)
    if (start, count) == (0, 4):
        os.abort()
    if (start, count) == (1, 2):  # once the snapshot is stored, and the first loop's checkpoint pruned
        while list(folder.parent.glob("checkpoints/*-000000-*")):
            time.sleep(0.05)
        os.abort()
print("sums", first["sum"], second["sum"])
"""


def test_snapshot_that_is_resumed_twice_finds_its_ended_loop(trainers):
    spec = script("-c", TWO_LOOPS, checkpoint=RARE_SAVES | {"keep": 1})
    run = trainers.local(spec, "--max-restarts=2", "--output=out")
    result = run.completes()
    assert (result.restarts, result.resumed_from_step > 4, "sums 6 36" in run.log) == (2, True, True)


@pytest.mark.parametrize(("lost", "storage"), [(0, "s3"), (2, "volume")], indirect=["storage"])
def test_sharded_snapshot_outlives_a_worker(trainers, storage, lost):
    (root, folder), spec = storage, script("resumable.py", "fsdp", workers=3, checkpoint=RARE_SAVES)
    workers = trainers.pods(spec, root=root, PACE=0.7, LOADER_WORKERS=0)
    step = reaches_a_safe_snapshot(workers[0])
    workers.pop(lost).signal_all(signal.SIGKILL)
    assert [each.exit_code() for each in workers] == [1, 1]
    assert newest_checkpoint(folder).step >= step

    first, *_ = trainers.pods(spec, root=root, attempt=1, LOADER_WORKERS=0)
    result = first.completes()
    assert result.resumed_from_step >= step
    # Worker 0 may store a snapshot that no step has followed. Worker 1 gets each with its notes.
    assert result.resume.verdict in (("Exact", "Unchecked") if lost else ("Exact",))
    assert [row.step for row in read_history(folder)] == list(range(1, result.steps + 1))


def test_recipes_snapshot_outlives_worker_0(trainers, undisturbed_toy):
    spec = toy(workers=2, checkpoint=RARE_SAVES)
    first, second = trainers.pods(spec, PACE=0.1)
    step = reaches_a_safe_snapshot(first)
    first.signal_all(signal.SIGKILL)
    assert second.ends("PeerLost", 1).checkpoint.step >= step
    result = trainers.pods(spec, attempt=1)[0].completes()
    assert (result.resumed_from_step >= step, result.resume.verdict) == (True, "Exact")
    assert result.weights_sha256 == undisturbed_toy.weights_sha256


def test_without_room_a_checkpoint_goes_straight_to_the_storage(trainers):
    spec = script("large.py", workers=2, checkpoint={"everySteps": 10, "keep": 5})
    workers = trainers.pods(spec, restarts=1, PACE=0.2, MNIST_DISK_LIMIT=100_000)
    workers[0].reaches(lambda beat: beat.checkpoint and beat.checkpoint.step, "a checkpoint")
    workers[1].ranks()[0].kill()
    (trainers.pod_folder / "work/hurry").touch()
    assert workers[0].completes().resumed_from_step in (10, 20)
    assert "no room for a snapshot" in workers[0].log
    assert weights(*workers) == undisturbed(trainers, spec)
    parts = [each.stat() for each in trainers.pod_folder.rglob("*.part-*")]
    on_disk = sum({each.st_ino: each.st_size for each in parts}.values())
    assert on_disk < sum(each.st_size for each in parts) / 2  # the frozen table is there once


def test_replicas_that_part_between_two_large_saves_are_each_kept(trainers):
    """The checkpoint of step 4 finds it out in the background, and a later one takes its place."""
    spec = script("large.py", workers=2, checkpoint={"everySteps": 2, "everySeconds": 0, "keep": 9})
    variables = {"STEPS": 8, "PARTING_STEP": 2, "PACE": 0.4}
    run = trainers.local(spec, "--output=out", "--max-restarts=1", FATAL_STEP=7, **variables)
    assert run.completes().restarts == 1
    assert not list(trainers.folder.glob("out/checkpoints/*-000000-*/step-*4.ckpt"))
    (calm := trainers.local(spec, "--output=calm", **variables | {"PACE": 0})).completes()
    assert weights(run) == weights(calm)
    assert len({line.split()[-1] for line in weights(run)}) == 2


def test_large_state_that_is_not_finite_replaces_no_checkpoint(trainers):
    """No loss shows it yet, so it is the background that finds it."""
    run = trainers.local(
        script("large.py", checkpoint={"everySteps": 3}), "--output=out", SPOILED_STEP=5, PACE=0.1
    )
    run.ends("NonFiniteLoss", 1)
    assert newest_checkpoint(open_folder(str(trainers.folder / "out"))).step == 3


DECISIONS = """
import torch.distributed as dist
from mnist_runtime.loops.peers import Peers
dist.init_process_group("gloo")
peers, rank = Peers(dist.get_rank(), 3), dist.get_rank()
for offered, answered in ((1, 1), (5_000, 1), (1, 50_000), (200_000, 900_000), (1, 1)):
    values, calls = ["a", "b", "c" * offered], []
    answers = ["x", "y" * answered, "z"]
    own = peers.decide(values[rank], lambda seen: calls.append(seen) or answers)
    assert own == answers[rank] and (calls[-1:] == [values]) == (rank == 0)
print("sums", peers.total([rank, 0.5]))
dist.destroy_process_group()
"""


def test_ranks_divide_a_save_whatever_the_size_of_their_offers_and_answers(trainers):
    (run := trainers.local(script("-c", DECISIONS, workers=3), "--output=out")).completes()
    assert len(re.findall(r"3\.0, 1\.5", run.log)) == 3


SMALL_STATE = """
import os, threading, time, torch, torch.distributed as dist, mnist_runtime as run
from mnist_runtime.loops import staging
dist.init_process_group("gloo")
rank, is_first = dist.get_rank(), os.environ["TORCHELASTIC_RESTART_COUNT"] == "0"
place, case = staging._place, os.environ["CASE"]

def place_late(*arguments):
    if threading.current_thread() is not threading.main_thread():
        print("in the background")
        if is_first and rank == 1 and case == "fails":
            raise ValueError("a broken save")
        time.sleep(0.25)  # while steps change the live tensors
    return place(*arguments)

staging._place = place_late
if rank == 1 and case == "mixed":
    staging.LARGE_STATE = 0  # so it meets the other rank in the loop

class Numbers(torch.utils.data.Dataset):
    def __len__(self):
        return 70

    def __getitem__(self, at):
        dist.barrier()  # as in a loader that gets its batches from rank 0
        return at

sums = {"own": torch.zeros(100_000), "common": torch.zeros(3)}
for step, number in run.steps(torch.utils.data.DataLoader(Numbers()), state={"sums": sums}):
    sums["own"] += number * (rank + 1)
    sums["common"] += number
    time.sleep(0.1 * is_first)
    if is_first and step == 60:
        os.abort()
print(f"rank {rank} ends with {sums['own'].mean():.0f}_{sums['common'].mean():.0f}")
"""


@pytest.mark.parametrize("case", ["alike", "mixed", "fails"])
def test_small_snapshot_is_of_its_own_step_whatever_the_background_does(trainers, case):
    spec = script("-c", SMALL_STATE, workers=2, checkpoint=RARE_SAVES)
    run = trainers.local(spec, "--max-restarts=1", "--output=out", CASE=case)
    assert run.completes().resumed_from_step > 0
    assert "in the background" in run.log
    assert ("ValueError: a broken save" in run.log) == (case == "fails")
    assert weights(run) == ["rank 0 ends with 2415_2415", "rank 1 ends with 4830_2415"]
