"""A quick draw of `make soak`'s planted causes, and what `why` and `profile` make of real runs."""

import gzip
import io
import json
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from mnist_runtime.state import SharedRankState
from mnist_store import open_folder
from mnist_store.diagnosis import read_diagnosis
from mnist_supervisor import scratch
from mnist_supervisor.ranks.ask_profile import profile
from tests.local.processes import Trainers, free_port, script, toy
from tests.soak.diagnosis import check_passing_nan_changes_nothing, draw, mistake, start

pytestmark = pytest.mark.preloaded

OWN_SAVES = """
import math, os, threading, torch
torch.manual_seed(0)
model, saved = torch.nn.Linear(2, 1), os.environ["MNIST_OUTPUT_DIR"] + "/last.pt"
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for step in range(20):
    optimizer.zero_grad()
    (model(torch.ones(2)).sum() * (math.nan if step == 12 else 1)).backward()
    optimizer.step()
    state = {"step": step, "weight": model.weight}
    (saving := threading.Thread(target=torch.save, args=[state, saved])).start()
    saving.join()
"""


def each_in_a_folder(trainers, plans, check):
    def run(number):
        (folder := trainers.folder / str(number)).mkdir()
        own = Trainers(folder, trainers.parents)
        try:
            return check(own, plans[number], start(own, plans[number]))
        finally:
            own.kill_all()

    with ThreadPoolExecutor(len(plans)) as pool:
        return list(pool.map(run, range(len(plans))))


def test_first_finding_names_the_planted_cause_and_a_healthy_run_has_none(trainers):
    causes = [("slow rank", "recipe"), ("slow input on one rank", "unchanged"), ("long evaluation", "steps")]
    # Long steps, so that the other tests' load is small beside the planted cause.
    quick = {"seconds": 0.3, "steps": 36, "ranks": 2, "rank": 0, "at": 12, "pause": 4, "loader_workers": 0}
    plans = [draw(seed, cause, style) | quick for seed, (cause, style) in enumerate(causes)]
    assert each_in_a_folder(trainers, plans, lambda _, plan, run: mistake(plan, run)) == [None] * 3
    evaluating, waiting = read_diagnosis(open_folder(str(trainers.folder / "2/out"))).ranks
    assert min(evaluating.evaluating_seconds, waiting.peers_seconds) > 3.5


def test_passing_nan_is_blamed_on_its_rank_and_changes_no_weight(trainers):
    def check(own, plan, run):
        assert mistake(plan, run) is None
        assert (run.report.result.restarts, run.report.result.resumed_from_step > 0) == (0, True)
        check_passing_nan_changes_nothing(own, plan, run)

    late = {"seconds": 0.2, "steps": 40, "at": 34, "ranks": 2, "rank": 1}
    each_in_a_folder(trainers, [draw(0, "passing NaN", style) | late for style in ("steps", "recipe")], check)


def test_workers_go_back_together_and_the_node_is_named(trainers):
    spec = toy(40, workers=2, checkpoint={"everySteps": 4})
    port = free_port()
    first = trainers.worker(spec, 0, port=port, MNIST_NODE_NAME="gpu-0")
    trainers.worker(spec, 1, port=port, MNIST_NODE_NAME="gpu-1", FAULT="nan once", PACE=0.1)
    [finding] = [each for each in first.completes().findings if each.kind == "NonFinite"]
    assert (finding.rank, finding.node, first.report.non_finite.passed) == (1, "gpu-1", True)
    assert (first.report.resume.verdict, first.report.rounds.by_cause) == ("Exact", {"NonFinite": 1})


def test_unchanged_script_cannot_save_weights_that_are_not_finite(trainers):
    trainer = trainers.local(script("-c", OWN_SAVES), "--output", "out")
    assert "the loss is nan at step 13" in trainer.ends("NonFiniteLoss", 1).message
    saved = torch.load(trainers.folder / "out/work/last.pt")
    assert (saved["step"], bool(saved["weight"].isfinite().all())) == (11, True)
    assert read_diagnosis(open_folder(str(trainers.folder / "out"))).reason == "NonFiniteLoss"


@pytest.mark.parametrize("spec", [toy(10**6), script("toy.py", 10**6)], ids=["recipe", "script"])
def test_profile_has_the_steps_asked_for_and_the_run_goes_on_and_shows_its_progress(trainers, spec):
    trainer = trainers.local(spec, PACE=0.02)
    trainer.passes_step(2)
    [rank] = trainer.ranks()
    channels = (path.parent for path in scratch.find("*/0/state"))
    channel = next(each for each in channels if SharedRankState.open(each / "state").pid == rank.pid)
    for steps in (3, 1):
        profile(channel, steps, packed := io.BytesIO())
        names = [each.get("name") for each in json.loads(gzip.decompress(packed.getvalue()))["traceEvents"]]
        assert names.count("aten::batch_norm") == steps
    trainer.passes_step(trainer.heartbeat().progress.step + 5)
    trainer.says(r"epoch \d+/\d+, step \d+/\d+: loss \d\.\d{4}, [\d,.]+ (steps|images)/s, \d+ s left")
    assert trainer.heartbeat().rounds is None
