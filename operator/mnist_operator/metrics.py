"""The operator's Prometheus metrics. Those of runs are read from the cache at each scrape."""

from collections.abc import Callable, Iterator
from typing import get_args

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from mnist_api.metrics import RUN_LABELS, OperatorMetric
from mnist_api.reasons import UNCHARGED
from mnist_api.recipe import DEFAULT_MODEL
from mnist_api.status import Phase
from mnist_operator.cache import Cache
from mnist_operator.cluster import ApiError
from mnist_operator.policies.blame import blames
from mnist_operator.training import Training

_Sample = tuple[OperatorMetric, float | None, *tuple[str, ...]]


class Metrics:
    def __init__(self, queue_depth: Callable[[], int]) -> None:
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)
        depth, duration = OperatorMetric.QUEUE_DEPTH.value, OperatorMetric.RECONCILE_DURATION.value
        calls, errors = OperatorMetric.API_REQUESTS.value, OperatorMetric.API_ERRORS.value
        Gauge(depth.name, depth.help, registry=self.registry).set_function(queue_depth)
        self.reconcile_duration = Histogram(duration.name, duration.help, registry=self.registry)
        self._calls = Counter(calls.name, calls.help, calls.labels, registry=self.registry)
        self._errors = Counter(errors.name, errors.help, errors.labels, registry=self.registry)
        self._errors.labels("network")  # so that a rate has a series to start from

    def count_call(self, method: str, error: ApiError | None) -> None:
        self._calls.labels(method).inc()
        if error:
            self._errors.labels(str(error.code or "network")).inc()

    def export_runs(self, cache: Cache) -> None:
        """Only the leader does, so that a sum over replicas counts each run once."""
        self.registry.register(_Runs(cache))


class _Runs(Collector):
    def __init__(self, cache: Cache) -> None:
        self._cache = cache

    def collect(self) -> Iterator[Metric]:
        families = {
            metric: (CounterMetricFamily if metric.value.kind == "counter" else GaugeMetricFamily)(
                metric.value.name, metric.value.help, labels=metric.value.labels
            )
            for metric in OperatorMetric
            if metric.value.labels[: len(RUN_LABELS)] == RUN_LABELS
        }
        # A deleted run and its namesake may be cached together for a moment.
        oldest_first = sorted(self._cache.trainings(), key=lambda each: each.created)
        runs = {(each.namespace, each.name): each for each in oldest_first}
        for identity, training in runs.items():
            for metric, value, *labels in self._samples(training):
                if value is not None:
                    families[metric].add_metric([*identity, *labels], value)
        return iter(families.values())

    def _samples(self, training: Training) -> Iterator[_Sample]:
        spec, status, observed = training.spec, training.status, self._cache.observe(training)
        placed = sum(bool(pod.node and not pod.ended) for pod in (*observed.workers, *observed.spares))
        if spec.script:
            yield OperatorMetric.INFO, 1, "script", ""
        else:
            yield OperatorMetric.INFO, 1, spec.recipe.model or DEFAULT_MODEL, spec.engine
        for phase in get_args(Phase):
            yield OperatorMetric.PHASE, int(phase == (status.phase or "Pending")), phase
        if status.reason:
            yield OperatorMetric.REASON, 1, status.reason
        yield OperatorMetric.WORKERS, spec.workers
        yield OperatorMetric.READY_WORKERS, status.ready_workers
        yield OperatorMetric.GPUS, placed * spec.gpus_per_worker
        yield OperatorMetric.ATTEMPT, status.attempt
        yield OperatorMetric.CHARGED_RESTARTS, status.restarts
        for cause, count in status.restarts_by_cause.items():
            yield OperatorMetric.RESTARTS, count, cause, "false" if cause in UNCHARGED else "true"
        yield OperatorMetric.RESTARTS_IN_PLACE, status.restarts_in_place
        yield OperatorMetric.GOODPUT, status.goodput
        for cause, seconds in status.time_spent.lost_seconds.items() if status.time_spent else ():
            yield OperatorMetric.LOST_TIME, seconds, cause
        for node, count in blames(status.node_faults).items():
            yield OperatorMetric.NODE_FAILURES, count, node
        for each in status.findings:
            rank = "" if each.rank is None else str(each.rank)
            yield OperatorMetric.FINDING, each.share, each.kind, rank, each.node or ""
        yield from _progress_samples(training)


def _progress_samples(training: Training) -> Iterator[_Sample]:
    status = training.status
    if progress := status.progress:
        yield OperatorMetric.STEP, progress.step
        yield OperatorMetric.PLANNED_STEPS, progress.total_steps or None
    if status.first_step_time:
        yield OperatorMetric.TIME_TO_FIRST_STEP, (status.first_step_time - training.created).total_seconds()
    if status.completion_time:
        yield OperatorMetric.COMPLETION_TIME, status.completion_time.timestamp()
    if result := status.result:
        yield OperatorMetric.RESULT_ACCURACY, result.accuracy
        yield OperatorMetric.RESULT_TEST_LOSS, result.test_loss
        yield OperatorMetric.RESULT_TRAIN_TIME, result.train_seconds
        yield OperatorMetric.RESULT_THROUGHPUT, result.samples_per_second
