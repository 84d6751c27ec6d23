"""Prometheus metrics for all of a worker's ranks, read from their shared state when scraped."""

import time
from collections.abc import Iterator
from itertools import accumulate

from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from mnist_api.metrics import TrainerMetric
from mnist_runtime.state import STEP_SECONDS_BUCKETS, SharedRankState
from mnist_supervisor.gpus import read_gpus
from mnist_supervisor.serve.state import WorkerState

_Values = dict[TrainerMetric, float | None]
_FAMILIES = {"counter": CounterMetricFamily, "gauge": GaugeMetricFamily, "histogram": HistogramMetricFamily}
_BOUNDS = [*(str(float(bound)) for bound in STEP_SECONDS_BUCKETS), "+Inf"]
_FIELDS = {
    TrainerMetric.STEP: "step",
    TrainerMetric.PLANNED_STEPS: "total_steps",
    TrainerMetric.EPOCH: "epoch",
    TrainerMetric.LOSS: "loss",
    TrainerMetric.LEARNING_RATE: "learning_rate",
    TrainerMetric.SAMPLES: "samples",
    TrainerMetric.COMPUTE: "compute_seconds",
    TrainerMetric.PEER_WAIT: "wait_seconds",
    TrainerMetric.DATA_WAIT: "data_seconds",
    TrainerMetric.EVALUATING: "evaluating_seconds",
    TrainerMetric.SAVING: "save_seconds",
    TrainerMetric.PAUSED: "other_seconds",
    TrainerMetric.LAST_STEP_TIME: "last_step_time",
    TrainerMetric.TEST_LOSS: "test_loss",
    TrainerMetric.ACCURACY: "accuracy",
}
_OF_GPU = (TrainerMetric.GPU_MEMORY_USED, TrainerMetric.GPU_MEMORY_CAPACITY, TrainerMetric.GPU_UTILIZATION)
_GPU_SECONDS = 2  # well within the timeout of a scrape
_UNKNOWN_IF_0 = (TrainerMetric.PLANNED_STEPS, TrainerMetric.EPOCH, TrainerMetric.SAMPLES)


def render(state: WorkerState) -> bytes:
    return generate_latest(_WorkerCollector(state))


class _WorkerCollector(Collector):
    def __init__(self, state: WorkerState) -> None:
        self._state = state

    def collect(self) -> Iterator[Metric]:
        state, config = self._state, self._state.config
        every = zip(config.ranks, state.shared, strict=True)
        ranks = {rank: shared for rank, shared in every if state.knows_step(rank)}
        values = {rank: _values(state, rank, shared) for rank, shared in ranks.items()}
        gpus = {rank: shared.gpu.decode() for rank, shared in ranks.items() if shared.gpu}
        for rank, reading in zip(gpus, read_gpus([*gpus.values()], _GPU_SECONDS), strict=True):
            values[rank] |= dict(zip(_OF_GPU, reading, strict=True))
        for metric in TrainerMetric:
            about = metric.value
            family = _FAMILIES[about.kind](about.name, about.help, labels=about.labels)
            for rank, shared in ranks.items():
                labels = [config.namespace, config.name, str(rank)]
                if isinstance(family, HistogramMetricFamily):
                    buckets = list(zip(_BOUNDS, accumulate(shared.step_buckets), strict=True))
                    family.add_metric(labels, buckets, shared.step_seconds)
                elif metric is TrainerMetric.LOGGED:
                    for key, number in state.logged.by_rank.get(rank, {}).items():
                        family.add_metric([*labels, key], number)
                elif (value := values[rank].get(metric)) is not None:
                    family.add_metric(labels, value)
            yield family


def _values(state: WorkerState, rank: int, shared: SharedRankState) -> _Values:
    values: _Values = {metric: shared.figure(field) for metric, field in _FIELDS.items()}
    values |= {metric: values[metric] or None for metric in _UNKNOWN_IF_0}
    speed = state.rates[state.config.ranks.index(rank)].measure()
    values[TrainerMetric.THROUGHPUT] = speed.samples_per_second
    if rank == 0:
        values |= _checkpoint_values(state)
    return values


def _checkpoint_values(state: WorkerState) -> _Values:
    # Ranks without a loop of ours save as they like, and no alert should wait for that.
    if not state.shared[0].total_epochs or (saved := state.checkpoint) is None:
        return {TrainerMetric.CHECKPOINT_INTERVAL: 0}
    # A checkpoint that this start resumed from may be days old, and yet nothing since is at risk.
    since = max(state.began, saved.time.timestamp() if saved.time else 0)
    return {
        TrainerMetric.CHECKPOINT_STEP: saved.step,
        TrainerMetric.CHECKPOINT_AGE: max(0, time.time() - since),
        TrainerMetric.CHECKPOINT_INTERVAL: state.config.spec.checkpoint.every_seconds,
        TrainerMetric.CHECKPOINT_DURATION: saved.duration_seconds,
        TrainerMetric.CHECKPOINT_FAILURES: saved.failures,
    }
