"""Start-up and recovery on the throwaway node, with the images present."""

import os
import re
import secrets
import signal
import time
from collections.abc import Iterator
from datetime import datetime
from statistics import median

import numpy as np

from benchmarks.table import REPEATS, Row
from tests.cluster.kube import ROOT, Namespace, Run, until
from tests.cluster.node import first_step_time, rank_process

TITLE = "On the cluster"
_WORKERS = 2
_IMAGE = "localhost/mnist-trainer:dev"
_SPEC = {
    "workers": _WORKERS,
    "recipe": {"model": "lenet", "precision": "fp32", "epochs": 100},
    "storage": {"claimName": "runs"},
    "checkpoint": {"everySteps": 20},
}


def rows() -> Iterator[Row]:
    namespace = Namespace(f"bench-{secrets.token_hex(3)}")
    try:
        claim = {"accessModes": ["ReadWriteMany"], "resources": {"requests": {"storage": "1Gi"}}}
        namespace.create("PersistentVolumeClaim", "runs", spec=claim)
        send_scripts(namespace)
        repeats = [
            (
                _by_hand(namespace, f"hand-{n}"),
                *_by_operator(namespace, f"run-{n}"),
                *_script(namespace, f"script-{n}"),
            )
            for n in range(REPEATS)
        ]
    finally:
        namespace.close()
    by_hand, cold, share, in_place, recovery, own_start, script_recovery = np.transpose(repeats)
    yield Row.of_repeats(
        cold / by_hand,
        what="`kubectl apply` to first step, against a hand-written Job",
        at_most=0.8,
        detail=f"{median(cold):.1f} s against {median(by_hand):.1f} s",
    )
    yield Row.of_repeats(
        share,
        what="The operator's share of that",
        unit="s",
        at_most=0.5,
        detail="from the run's creation to its Job's",
    )
    yield Row.of_repeats(
        in_place / cold,
        what="A rank's death to the next step of a recipe, against a cold start",
        at_most=0.3,
        detail=f"{median(in_place):.2f} s against {median(cold):.1f} s",
    )
    yield Row.of_repeats(
        script_recovery - own_start,
        what="The same for a script with `steps()`, beyond the script's own start",
        unit="s",
        at_most=1,
        detail=f"{median(script_recovery):.2f} s against {median(own_start):.2f} s "
        "from its first line to its first step",
    )
    yield Row.of_repeats(
        recovery / cold,
        what="A rank's death to the next step in new pods, against a cold start",
        at_most=1.3,
        detail=f"{median(recovery):.1f} s against {median(cold):.1f} s",
    )


def _by_operator(namespace: Namespace, name: str) -> tuple[float, float, float, float]:
    applied = time.time()
    run = namespace.run(name, _SPEC)
    cold = (
        datetime.fromisoformat(
            run.wait(lambda status: "firstStepTime" in status)["firstStepTime"]
        ).timestamp()
        - applied
    )
    # An upper bound: the status that names the Job is written after the Job.
    created = namespace.versions[run.uid][0][0]
    share = next(seen for seen, status in run.history if "jobName" in status) - created

    run.has_checkpoint()
    in_place = _restart_in_place(run)
    remove(run)

    run = namespace.run(f"{name}-anew", _SPEC | {"recovery": {"inPlace": False}})
    run.has_checkpoint()
    killed = _kill_rank(run)
    recovery = first_step_of_next_attempt(run) - killed
    remove(run)
    return cold, share, in_place, recovery


def _script(namespace: Namespace, name: str) -> tuple[float, float]:
    script = {"command": ["python", "long_script.py", "--steps"], "code": {"configMapName": "script"}}
    run = namespace.run(
        name, {key: value for key, value in _SPEC.items() if key != "recipe"} | {"script": script}
    )
    run.has_checkpoint()
    own_start = max(map(float, re.findall(r"first step after ([\d.]+) s", run.logs())))
    recovery = _restart_in_place(run)
    remove(run)
    return own_start, recovery


def _kill_rank(run: Run) -> float:
    victim = rank_process(run.pods()[1])
    killed = time.time()
    os.kill(victim, signal.SIGKILL)
    return killed


def _restart_in_place(run: Run) -> float:
    first = run.pods()[0]
    killed = _kill_rank(run)
    until(lambda: first_step_time(first) > killed, "next step", every=1)
    return first_step_time(first) - killed


def remove(run: Run) -> None:
    run.delete()
    until(lambda: not run.pods(), "removal of the pods")


def first_step_of_next_attempt(run: Run) -> float:
    run.reaches(attempt=1, phase="Running")
    pod = run.pods(attempt=1)[0]
    return until(lambda: first_step_time(pod), "first step", every=1)


def send_scripts(namespace: Namespace) -> None:
    files = (f"--from-file={ROOT}/benchmarks/baselines/{name}" for name in ("tutorial.py", "long_script.py"))
    namespace.kubectl("create", "configmap", "script", *files)


def apply_job(namespace: Namespace, name: str, command: str, workers: int) -> None:
    """A hand-written Indexed Job, from the same image."""
    container = {
        "name": "trainer",
        "image": _IMAGE,
        "command": ["sh", "-c", f"exec {command}"],
        "env": [{"name": "HOME", "value": "/tmp"}, {"name": "OMP_NUM_THREADS", "value": "1"}],
        "volumeMounts": [{"name": "script", "mountPath": "/script"}],
        "securityContext": {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}},
    }
    pod = {
        "subdomain": name,
        "restartPolicy": "Never",
        "terminationGracePeriodSeconds": 1,
        "containers": [container],
        "volumes": [{"name": "script", "configMap": {"name": "script"}}],
        "securityContext": {"runAsNonRoot": True, "seccompProfile": {"type": "RuntimeDefault"}},
    }
    job = {
        "completionMode": "Indexed",
        "completions": workers,
        "parallelism": workers,
        "template": {"spec": pod},
    }
    service = {"clusterIP": "None", "publishNotReadyAddresses": True, "selector": {"job-name": name}}
    items = [
        {"apiVersion": "v1", "kind": "Service", "metadata": {"name": name}, "spec": service},
        {
            "apiVersion": "batch/v1",
            "kind": "Job",
            "metadata": {"name": name},
            "spec": job | {"backoffLimit": 0},
        },
    ]
    namespace.kubectl("apply", "-f", "-", given={"apiVersion": "v1", "kind": "List", "items": items})


def _by_hand(namespace: Namespace, name: str) -> float:
    torchrun = f"torchrun --nnodes={_WORKERS} --node-rank=$JOB_COMPLETION_INDEX --master-addr={name}-0.{name}"
    applied = time.time()
    apply_job(
        namespace, name, f"{torchrun} /script/tutorial.py --model lenet --data $MNIST_DATA_DIR", _WORKERS
    )

    def first_step() -> str | None:
        log = namespace.kubectl(
            "logs", "-l", f"job-name={name}", "--timestamps", "--tail=-1", check=False
        ).stdout
        return min((line.split()[0] for line in log.splitlines() if "first step" in line), default=None)

    stepped = datetime.fromisoformat(until(first_step, "first step", every=3)).timestamp()
    namespace.kubectl("delete", f"job/{name}", f"service/{name}", "--cascade=foreground")
    return stepped - applied
