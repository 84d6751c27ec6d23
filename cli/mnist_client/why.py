"""Gathers what a cluster knows of a run: its status, its Warning Events and a failed worker's log.

It only reads. What cannot be read becomes a note.
"""

import re
from collections import defaultdict
from datetime import datetime, timedelta

from mnist_api.errors import MnistError
from mnist_api.findings import Kind
from mnist_api.log_excerpt import telling_lines
from mnist_api.masking import Secrets
from mnist_api.model import Json
from mnist_api.names import CONTAINER
from mnist_api.status import Failure
from mnist_api.why import LogExcerpt, WarningEvent, Why
from mnist_client.kube.connection import ClusterError, Connection
from mnist_client.kube.nodes import Kubelets
from mnist_client.kube.objects import Pod, list_pods
from mnist_client.kube.runs import NO_OPERATOR, RunResource

_MOST_EVENTS = 5
_LOG_LINES, _LOG_BYTES = 2000, 4 << 20
_BEFORE_A_FAILURE = timedelta(minutes=1)  # its time is when the operator heard of it
_JOB_LABEL = "batch.kubernetes.io/job-name"


def from_status(run: RunResource) -> Why:
    return Why.of(run.name, run.status, world_size=run.world_size)


def needs_evidence(why: Why) -> bool:
    """Whether the Events and the log have a bearing on how the run is now."""
    return not why.is_on_course or any(each.kind == Kind.RESTARTS for each in why.findings)


def explain_run(cluster: Connection, run: RunResource) -> Why:
    why = from_status(run)
    if run.status.phase is None:
        why = why.replace(message=NO_OPERATOR)
    if needs_evidence(why):
        why = _with_evidence(why, cluster, run)
    if 0 < len(why.rank_times) < why.world_size and run.status.storage:
        why = _noted(why, f"for all ranks, run `mnist-train why` on what {_fetch(cluster, run)} gets")
    return why.masked(Secrets.of(run.spec))


def _with_evidence(why: Why, cluster: Connection, run: RunResource) -> Why:
    pods = None
    try:
        pods = list_pods(cluster, run.pod_selector)
    except MnistError as error:
        why = _noted(why, f"the pods and their logs are left out, as {_cause(error, 'list pods')}")
    try:
        why = why.replace(events=_warnings(cluster, run, pods or []))
    except MnistError as error:
        why = _noted(why, f"the Events are left out, as {_cause(error, 'list events')}")
    if pods is not None and why.last_failure:
        why = _with_log(why, cluster, run, pods, why.last_failure)
    return why


def _with_log(why: Why, cluster: Connection, run: RunResource, pods: list[Pod], failure: Failure) -> Why:
    worker = failure.worker or 0
    left_out = f"the log of worker {worker} is left out, as"
    stored = f": {_fetch(cluster, run)} gets what was stored" if run.status.storage else ""
    pod = next((pod for pod in pods if (pod.attempt, pod.worker) == (failure.attempt, worker)), None)
    if pod is None or not pod.started:
        return _noted(why, f"{left_out} its pod {'never ran' if pod else f'is gone{stored}'}")
    try:
        with Kubelets(cluster).reaching(pod) as there:
            if pod.running:  # it has restarted in place, and may have printed much since
                since = (failure.time - _BEFORE_A_FAILURE).isoformat()
                log = there.log(pod.name, container=CONTAINER, since_time=since, limit_bytes=_LOG_BYTES)
            else:
                log = there.log(pod.name, container=CONTAINER, tail=_LOG_LINES)
    except MnistError as error:
        return _noted(why, f"{left_out} {_cause(error, 'get pods/log')}{stored}")
    lines = telling_lines(log, failure.message, went_on=pod.running)
    return why.replace(log=LogExcerpt(worker=worker, lines=lines)) if lines else why


def _warnings(cluster: Connection, run: RunResource, pods: list[Pod]) -> list[WarningEvent]:
    """Also those of pods and Jobs that are gone, which are known by their names."""
    jobs = {run.status.job_name, *(pod.labels.get(_JOB_LABEL) for pod in pods)}
    stems = tuple(f"{job.rpartition('-')[0]}-" for job in jobs if job)
    equal = defaultdict[tuple[str, str], list[WarningEvent]](list)
    for event in cluster.items("events", fields="type=Warning"):
        about = event.get("involvedObject") or {}
        kind, name = about.get("kind"), about.get("name", "")
        is_part = kind in ("Job", "Pod") and name.startswith(stems)
        if about.get("uid") == run.uid or is_part or (kind, name) == ("PersistentVolumeClaim", run.claim):
            found = _warning(event, f"{kind}/{name}")
            equal[found.reason, _without_names(found.message, stems)].append(found)
    merged = [
        max(group, key=lambda each: each.time).replace(count=sum(each.count for each in group))
        for group in equal.values()
    ]
    return sorted(merged, key=lambda each: each.time, reverse=True)[:_MOST_EVENTS]


def _warning(event: Json, about: str) -> WarningEvent:
    """The scheduler writes a series, and others a count and a last time."""
    series = event.get("series") or {}
    time = series.get("lastObservedTime") or event.get("lastTimestamp") or event.get("eventTime")
    return WarningEvent(
        about=about,
        reason=event.get("reason") or "",
        message=event.get("message") or "",
        count=series.get("count") or event.get("count") or 1,
        time=datetime.fromisoformat(time or event["metadata"]["creationTimestamp"]),
    )


def _without_names(message: str, stems: tuple[str, ...]) -> str:
    """What is left when pods' names and addresses are taken out."""
    names = (rf"{re.escape(stem)}[\w()-]*" for stem in stems)
    return re.sub("|".join([*names, r"\d+(\.\d+){3}"]), "", message)


def _cause(error: MnistError, right: str) -> str:
    return f"you may not {right}" if isinstance(error, ClusterError) and error.forbidden else str(error)


def _fetch(cluster: Connection, run: RunResource) -> str:
    return f"`{cluster.hint('fetch', run.name, *([] if run.status.result else ['--all']))}`"


def _noted(why: Why, note: str) -> Why:
    return why.replace(notes=[*why.notes, note])
