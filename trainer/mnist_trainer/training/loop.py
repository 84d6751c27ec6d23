"""The training loop."""

import functools
import math
import time
from dataclasses import replace

import torch
from torch import Tensor

from mnist_runtime.seeds import mix
from mnist_runtime.sync import Agreement
from mnist_trainer.engines.engine import TrainingState
from mnist_trainer.models import own_state
from mnist_trainer.recipe.kinds import is_users
from mnist_trainer.training import rank_states
from mnist_trainer.training.device import seed_generators
from mnist_trainer.training.evaluation import evaluate
from mnist_trainer.training.run import RecipeRun


def train(run: RecipeRun) -> bool:
    """True at the end of the recipe, and False if the ranks have agreed to stop before it."""
    if run.has_resumed:
        _begin_notes(run)
    if run.fetched_weights:  # so that no later start has to fetch them
        save(run)
    if not _evaluate_if_due(run):  # the last start may have stopped between an epoch and its evaluation
        return False
    while not run.chosen.out_of_patience and (steps := _next_steps(run)):
        run.group.shared.enter("Training")
        run.group.stopwatch.restart()
        losses = []
        for step in steps:
            losses.append(_step(run, step))
            run.group.stopwatch.end_step()
            if step + 1 == run.notes.next_step:
                _note(run, losses[-1])
            run.group.shared.step = step + 1
            if run.group.shared.profile_steps:
                run.profiler.end_step()
        agreed = _sync(run, losses)
        if agreed.stop or not _evaluate_if_due(run):
            return False
        if agreed.save:
            save(run)
        elif agreed.snapshot:
            _take_snapshot(run)
    return True


def _next_steps(run: RecipeRun) -> range:
    """Those up to the ranks' next agreement. Only then does the host wait for the device."""
    step, epoch = run.recorder.counters.step, run.order.steps_per_epoch
    return range(step, min(run.step_sync.plan(step), step - step % epoch + epoch, run.order.total_steps))


def _sync(run: RecipeRun, losses: list[Tensor]) -> Agreement:
    def total(wishes: list[float]) -> list[float]:
        # In float64, because the order of a sum depends on its place in the vector, and so on timing.
        return run.group.sum(torch.cat([run.group.on_device(*wishes), torch.stack(losses).double()]))

    agreed = run.step_sync.sync(run.recorder.counters.step + len(losses), total)
    if not math.isfinite(sum(agreed.sums)):
        own = enumerate(losses, run.recorder.counters.step + 1)
        run.group.shared.non_finite_step = next((step for step, loss in own if not loss.isfinite()), 0)
    run.recorder.record_steps(agreed.sums, *run.group.stopwatch.read())
    return agreed


def _step(run: RecipeRun, step: int) -> Tensor:
    if run.captured:
        return run.captured.train_step(step, run.recorder.rate(step), functools.partial(_reseed, run, step))
    _reseed(run, step)
    if run.data.streamed:
        with run.group.stopwatch.reading():
            batches = run.batches.train(step)
    else:  # taking them from memory is computing
        batches = run.batches.train(step)
    return run.engine.train_step(batches, run.recorder.rate(step))


def _reseed(run: RecipeRun, step: int) -> None:
    seed_generators(mix(run.settings.seed, step, run.group.rank), run.group.device)


def save(run: RecipeRun) -> None:
    """Every rank must call it, because each holds a part of the state."""
    with run.step_sync.saving(snapshot=False):
        if (state := _export(run)) and run.checkpointer:
            run.checkpointer.save(state, run.recorder.counters)
    _begin_notes(run)


def _take_snapshot(run: RecipeRun) -> None:
    with run.step_sync.saving(snapshot=True):
        folder = run.checkpointer.snapshot_folder() if run.checkpointer else None
        has_room = run.group.count(folder is not None)
        if has_room and (state := _export(run)) and run.checkpointer and folder:
            run.checkpointer.save(state, run.recorder.counters, folder)
    if has_room:
        _begin_notes(run, snapshot=True)


def _begin_notes(run: RecipeRun, *, snapshot: bool = False) -> None:
    run.notes.begin(run.recorder.counters.step, {"the model": run.classifier.parameters()}, snapshot=snapshot)


def _note(run: RecipeRun, loss: Tensor) -> None:
    weights = {"the model": run.classifier.parameters()}
    run.notes.see_step(run.notes.next_step, weights, {"loss": loss.item()})


def note_next_step(run: RecipeRun, seconds: float) -> None:
    """After a stop's save, takes a step that is not kept, for the resume to compare with.

    Not if it may take longer than `seconds`, nor before an evaluation that may change a user's model.
    """
    counters = run.recorder.counters
    is_quick = counters.train_seconds < seconds * counters.step
    may_change = _is_evaluation_due(run) and is_users(run.settings.model)
    if counters.step < run.order.total_steps and not may_change and not run.group.count(not is_quick):
        run.group.stopwatch.restart()
        _note(run, _step(run, counters.step))


def _is_evaluation_due(run: RecipeRun) -> bool:
    counters = run.recorder.counters
    return run.order.ends_epoch(counters.step) and counters.evaluated_step != counters.step


def _export(run: RecipeRun) -> TrainingState | None:
    of_ranks = rank_states.collect(run.classifier.network, run.group)
    if run.group.rank > 0 and not run.resolution.zero_stage:
        return None
    state = run.engine.export()
    return replace(state, rank_states=of_ranks, answers=run.chosen.answers, best_weights=run.chosen.weights)


def _evaluate_if_due(run: RecipeRun) -> bool:
    """False if a stop has cut it short."""
    if not _is_evaluation_due(run):
        return True
    run.profiler.stop()  # or it would record all of the evaluation
    run.group.shared.enter("Evaluating")
    _reseed(run, run.recorder.counters.step)
    before, began = own_state.read(run.classifier), time.monotonic()
    if not (finished := _evaluate(run)):
        own_state.write(run.classifier, before)  # the next start evaluates again, from the beginning
    run.group.shared.evaluating_seconds += time.monotonic() - began
    return finished


def _evaluate(run: RecipeRun) -> bool:
    scores = {}
    for role in ("validation", "test") if run.data.validation else ("test",):
        batches = run.batches.each_once(role)
        found = evaluate(run.engine, run.classifier, run.group, batches, run.data.splits[role])
        if found is None:
            return False
        scores[role] = found
    run.recorder.record_evaluation(**scores)
    if run.chosen.consider(scores["test"].answers) and (run.group.rank == 0 or run.resolution.zero_stage):
        weights = run.engine.export().weights
        run.chosen.weights = weights if run.group.rank == 0 else None
    return True
