"""A heartbeat or a scrape is asked for at any time, not only just after the main loop's look."""

import time

from prometheus_client.parser import text_string_to_metric_families

from mnist_api.metrics import TrainerMetric
from mnist_runtime.state import SharedRankState
from mnist_supervisor.folder.history import LoggedValues
from mnist_supervisor.serve.metrics import render
from mnist_supervisor.serve.state import WorkerState
from tests.unit.trainer.configs import pod_config


def take_step(shared, seconds):
    shared.step, shared.total_steps, shared.samples = shared.step + 1, 11, shared.samples + 16
    shared.count_duration(seconds)
    shared.mark_step_time(time.time())


def test_speed_is_as_recent_as_the_step():
    ranks = [SharedRankState.blank() for _ in range(2)]
    state = WorkerState(pod_config(), ranks, LoggedValues(lambda rows: None))

    def figures():
        progress = state.heartbeat().progress
        return progress.step, progress.steps_per_second, progress.samples_per_second, progress.eta_seconds

    state.refresh()
    take_step(ranks[0], 0.5)
    assert figures() == (1, 2, 128, 5)
    take_step(ranks[0], 0.25)
    assert figures() == (2, 4, 256, 2.25)
    state.refresh()
    assert figures() == (2, 4, 256, 2.25)


def test_scraped_throughput_is_as_recent_as_the_step():
    ranks = [SharedRankState.blank() for _ in range(2)]
    state = WorkerState(pod_config(), ranks, LoggedValues(lambda rows: None))
    state.refresh()
    take_step(ranks[0], 0.5)
    take_step(ranks[1], 0.25)
    families = {each.name: each for each in text_string_to_metric_families(render(state).decode())}
    assert [each.value for each in families[TrainerMetric.THROUGHPUT.value.name].samples] == [32, 64]
