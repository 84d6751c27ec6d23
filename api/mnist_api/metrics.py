"""Every Prometheus metric, for the code that exports it, the dashboards and the docs."""

from dataclasses import dataclass
from enum import Enum
from typing import Literal

# Not `namespace`, which Prometheus sets to that of the scraped pod.
RUN_LABELS = ("run_namespace", "run")
RANK_LABELS = (*RUN_LABELS, "rank")


@dataclass(frozen=True)
class Metric:
    name: str
    kind: Literal["gauge", "counter", "histogram"]
    help: str
    labels: tuple[str, ...]


def _of_rank(name: str, kind: Literal["gauge", "counter", "histogram"], text: str) -> Metric:
    return Metric(f"mnist_{name}", kind, text, RANK_LABELS)


def _of_run(name: str, text: str, *labels: str) -> Metric:
    return Metric(f"mnist_run_{name}", "gauge", text, (*RUN_LABELS, *labels))


class TrainerMetric(Enum):
    """Served by each trainer pod for its own ranks. Only rank 0 has the checkpoint metrics."""

    STEP = _of_rank("train_step", "gauge", "Optimizer steps done.")
    PLANNED_STEPS = _of_rank("train_planned_steps", "gauge", "Optimizer steps in the whole run.")
    EPOCH = _of_rank("train_epoch", "gauge", "The current epoch, from 1.")
    LOSS = _of_rank("train_loss", "gauge", "The recent mean training loss.")
    LEARNING_RATE = _of_rank("train_learning_rate", "gauge", "The current learning rate.")
    SAMPLES = _of_rank("train_samples_total", "counter", "Images that this rank trained on in this start.")
    THROUGHPUT = _of_rank("train_samples_per_second", "gauge", "This rank's recent images a second.")
    STEP_DURATION = _of_rank("train_step_duration_seconds", "histogram", "The time of one step.")
    COMPUTE = _of_rank("train_compute_seconds_total", "counter", "Time in steps spent computing.")
    PEER_WAIT = _of_rank("train_peer_wait_seconds_total", "counter", "Time in steps spent waiting for peers.")
    DATA_WAIT = _of_rank("train_data_wait_seconds_total", "counter", "Time in steps spent waiting for data.")
    EVALUATING = _of_rank("train_evaluating_seconds_total", "counter", "Time spent evaluating.")
    SAVING = _of_rank("train_saving_seconds_total", "counter", "Time spent waiting for saves.")
    PAUSED = _of_rank("train_other_seconds_total", "counter", "Time in other long pauses, as for compiling.")
    LAST_STEP_TIME = _of_rank("train_last_step_timestamp_seconds", "gauge", "When the last step ended.")
    TEST_LOSS = _of_rank("test_loss", "gauge", "Test loss at the last evaluation.")
    ACCURACY = _of_rank("test_accuracy_ratio", "gauge", "Test accuracy at the last evaluation.")
    LOGGED = Metric(
        "mnist_train_logged_value", "gauge", "The last value that a script logged.", (*RANK_LABELS, "name")
    )
    CHECKPOINT_STEP = _of_rank("checkpoint_step", "gauge", "The step of the newest checkpoint.")
    CHECKPOINT_AGE = _of_rank(
        "checkpoint_age_seconds", "gauge", "Time since the last checkpoint, or since this start before one."
    )
    CHECKPOINT_INTERVAL = _of_rank(
        "checkpoint_interval_seconds", "gauge", "checkpoint.everySeconds, or 0 if nothing is saved by time."
    )
    CHECKPOINT_DURATION = _of_rank("checkpoint_duration_seconds", "gauge", "The time of the last save.")
    CHECKPOINT_FAILURES = _of_rank("checkpoint_failures_total", "counter", "Saves that failed in this start.")
    GPU_MEMORY_USED = _of_rank("gpu_memory_used_bytes", "gauge", "Memory in use on this rank's GPU.")
    GPU_MEMORY_CAPACITY = _of_rank("gpu_memory_capacity_bytes", "gauge", "All memory of this rank's GPU.")
    GPU_UTILIZATION = _of_rank("gpu_utilization_ratio", "gauge", "The share of time that the GPU was busy.")


class OperatorMetric(Enum):
    """Served by the operator. A run's metrics last as long as its resource."""

    INFO = _of_run("info", "Always 1. The model of a script is `script`.", "model", "engine")
    PHASE = _of_run("phase", "1 for the run's phase, 0 for the others.", "phase")
    REASON = _of_run("reason", "1, for the run's current reason.", "reason")
    WORKERS = _of_run("workers", "Workers that the spec asks for.")
    READY_WORKERS = _of_run("ready_workers", "Workers that have met all the others.")
    GPUS = _of_run("gpus", "GPUs that the run's pods hold.")
    STEP = _of_run("step", "Optimizer steps done, as in status.")
    PLANNED_STEPS = _of_run("planned_steps", "Optimizer steps in the whole run.")
    TIME_TO_FIRST_STEP = _of_run("time_to_first_step_seconds", "From the run's creation to its first step.")
    RESULT_ACCURACY = _of_run("result_accuracy_ratio", "The final test accuracy.")
    RESULT_TEST_LOSS = _of_run("result_test_loss", "The final test loss.")
    RESULT_TRAIN_TIME = _of_run("result_train_seconds", "Time in training steps, over the whole run.")
    RESULT_THROUGHPUT = _of_run("result_samples_per_second", "Images a second, over the whole run.")
    COMPLETION_TIME = _of_run("completion_timestamp_seconds", "When the run succeeded or failed.")
    ATTEMPT = _of_run("attempt", "The current attempt, from 0.")
    CHARGED_RESTARTS = _of_run("charged_restarts", "Restarts that count towards maxRestarts.")
    RESTARTS_IN_PLACE = _of_run("restarts_in_place", "Those of them that kept their pods.")
    GOODPUT = _of_run("goodput_ratio", "Time in work that was kept, over the time since the first step.")
    LOST_TIME = _of_run("lost_seconds", "The rest of that time, by cause.", "cause")
    NODE_FAILURES = _of_run(
        "node_failures", "Failures blamed on a node. A fault that also came on another is not.", "node"
    )
    FINDING = _of_run(
        "finding", "The share of the run's time that a finding costs. 0 for a risk.", "kind", "rank", "node"
    )
    RESTARTS = Metric(
        "mnist_run_restarts_total",
        "counter",
        "Restarts, for each cause that occurred. Those with charged true add up to status.restarts.",
        (*RUN_LABELS, "cause", "charged"),
    )
    QUEUE_DEPTH = Metric("mnist_operator_queue_depth", "gauge", "Runs that wait for a pass.", ())
    RECONCILE_DURATION = Metric(
        "mnist_operator_reconcile_duration_seconds", "histogram", "The time of one pass over a run.", ()
    )
    API_REQUESTS = Metric(
        "mnist_operator_api_requests_total", "counter", "API calls other than watches.", ("method",)
    )
    API_ERRORS = Metric(
        "mnist_operator_api_errors_total",
        "counter",
        "Failed API calls, by HTTP status or network.",
        ("code",),
    )
