"""Runs, Jobs and workers in the state that a test needs, with everything else ordinary."""

from datetime import UTC, datetime, timedelta

from mnist_api.worker import Progress, Report
from mnist_operator.observed import Claim, Exit, Job, Observed, WorkerPod
from mnist_operator.plan import plan
from mnist_operator.settings import Defaults
from mnist_operator.training import Training
from tests.unit.samples import RESULT

EPOCH = datetime(2030, 1, 1, tzinfo=UTC)
UID = "0a1b2c3d-0000-4000-8000-000000000001"
DEFAULTS = Defaults(image="trainer:1")
S3 = {"s3": {"url": "s3://bucket/runs"}}
RUNNING = {"phase": "Running", "reason": "Training", "jobName": "job", "activeSince": EPOCH.isoformat()}


def at(seconds):
    return EPOCH + timedelta(seconds=seconds)


def resource(spec=None, status=None, **metadata):
    return {
        "metadata": {
            "namespace": "team",
            "name": "example",
            "uid": UID,
            "generation": 1,
            "resourceVersion": "1",
            "creationTimestamp": EPOCH.isoformat(),
        }
        | metadata,
        "spec": {"workers": 2} | (spec or {}),
        "status": {"observedGeneration": 1} | status if status else {},
    }


def training(spec=None, status=None, defaults=DEFAULTS, **metadata):
    return Training.parse(resource(spec, status, **metadata), defaults)


def job(run, **fields):
    attempt = fields.setdefault("attempt", run.status.attempt)
    ordinary = {"size": run.spec.workers, "shape": run.shape, "created": EPOCH, "in_queue": bool(run.queue)}
    return Job(name=run.job_name(attempt), uid=f"job-{attempt}", owner_uid=run.uid, **ordinary | fields)


def pending(index, attempt=0, **fields):
    identity = {"name": f"pod-{attempt}-{index}", "uid": f"uid-{attempt}-{index}", "job_name": ""}
    return WorkerPod(**identity, attempt=attempt, index=index, **{"created": EPOCH} | fields)


def placed(index, **fields):
    return pending(index, **{"node": "node-a", "placed_at": EPOCH} | fields)


def running(index, **fields):
    return placed(index, **{"started_at": EPOCH, "ready": True} | fields)


def exited(index, reason=None, message="", *, second=20, code=1, step=None, oom=False, report=None, **fields):
    words = reason and Report(
        reason=reason,
        message=message,
        time=at(second),
        progress=None if step is None else Progress(step=step, total_steps=470, epoch=1, total_epochs=2),
        **report or {},
    )
    end = Exit(code=code, time=at(second), out_of_memory=oom, report=words)
    return running(index, **{"ready": False, "ended": True, "exit": end} | fields)


def finished(index, **fields):
    return exited(index, "Completed", code=0, report={"result": RESULT} if index == 0 else {}, **fields)


def claim(*modes, bound=True):
    return Claim(uid="claim", created=EPOCH, bound=bound, access_modes=modes)


def decide(run, *workers, second=30, jobs=None, **observed):
    jobs = (job(run),) if jobs is None else tuple(jobs)
    return plan(run, Observed(jobs=jobs, workers=workers, **observed), at(second))
