"""One pass over one run: observe, plan, write the status, act."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from datetime import UTC, datetime, timedelta

from mnist_api.reasons import Reason
from mnist_operator.actions import StartAttempt
from mnist_operator.cache import Cache
from mnist_operator.cluster import ApiError, ApiKind, Cluster
from mnist_operator.executor import Executor, RefusedError
from mnist_operator.heartbeats import Heartbeats
from mnist_operator.listing import list_run, read_run, read_workload
from mnist_operator.node_leases import NodeLeases
from mnist_operator.observed import Claim, Note, Observed, WorkerPod
from mnist_operator.plan import Plan, plan
from mnist_operator.policies import claims, expansion, liveness, queue, server
from mnist_operator.policies.diagnosis import WARNING_EVENTS, stuck_objects
from mnist_operator.settings import ChartSettings
from mnist_operator.status import ends_attempt
from mnist_operator.training import Training

_POLL_SECONDS = 2.0
_LONGEST_RETRY = 300.0
_POLLS_PER_SECOND = 20  # over all runs


class Reconciler:
    def __init__(
        self,
        cluster: Cluster,
        cache: Cache,
        heartbeats: Heartbeats,
        settings: ChartSettings,
        clock: Callable[[], datetime] = lambda: datetime.now(UTC),
    ) -> None:
        self._cluster, self._cache, self._heartbeats, self._clock = cluster, cache, heartbeats, clock
        self._leases = NodeLeases(cluster)
        self._executor = Executor(cluster, cache, settings, self._leases)
        self._refusals: dict[str, tuple[str, datetime]] = {}
        self._polling: set[str] = set()
        self._begun: set[str] = set()

    async def reconcile(self, run: str) -> float | None:
        """Returns the seconds until the run needs a pass even if nothing is reported."""
        self._polling.discard(run)
        decision = await self._decide(run)
        if decision and await self._start_at_once(*decision):
            return _POLL_SECONDS
        if decision and _is_irreversible(*decision):
            # The watches lag, each by its own amount. That may colour a message, but never ends an attempt.
            await list_run(self._cluster, self._cache, decision[0])
            decision = await self._decide(run)
        if decision is None:
            self._heartbeats.follow(run, None)
            self._refusals.pop(run, None)
            self._begun.discard(run)
            return None

        training, decided = decision
        now = self._clock()
        changed = decided.status != training.status
        if changed and not await self._executor.write_status(training, decided.status, now):
            await list_run(self._cluster, self._cache, training)
            return 0
        try:
            for action in decided.actions:
                await self._executor.act(replace(training, status=decided.status), action, now)
            self._refusals.pop(run, None)
        except RefusedError as refusal:
            # At once the first time, to say so in status, and then ever less often. An edit cuts it short.
            _, since = self._refusals.get(run, ("", now))
            self._refusals[run] = str(refusal), since
            waited = (now - since).total_seconds()
            return waited and min(max(waited / 2, _POLL_SECONDS), _LONGEST_RETRY)
        return self._delay(run, decided, now)

    async def _start_at_once(self, training: Training, decided: Plan) -> bool:
        """A first Job needs no status before it, as no earlier attempt has to be put on record.

        A status write costs the API server about as much as creating the run and all its children.
        """
        starts = any(isinstance(action, StartAttempt) for action in decided.actions)
        if not starts or not self._cache.is_new(training.uid) or training.uid in self._begun:
            return False
        self._begun.add(training.uid)  # if its Job is deleted, it looks new again, but may have pods
        if await read_run(self._cluster, self._cache, training) is not training:
            return False
        try:
            for action in decided.actions:
                await self._executor.act(replace(training, status=decided.status), action, self._clock())
        except (ApiError, RefusedError):  # the usual way meets it again, and says so in status
            return False
        return True

    async def _decide(self, run: str) -> tuple[Training, Plan] | None:
        if (training := self._cache.training(run)) is None:
            return None
        refusal, _ = self._refusals.get(run, (None, None))
        observed = replace(self._cache.observe(training), refusal=refusal)
        if first := observed.job(0) or next(iter(observed.reservations), None):
            training = training.as_started(first.defaults)
        observed = await self._with_unwatched(training, observed)
        return training, plan(training, observed, self._clock())

    async def _with_unwatched(self, training: Training, observed: Observed) -> Observed:
        """Adds what no watch reports."""
        status = training.status
        current = [] if status.finished else observed.workers_of(status.attempt)
        observed = self._with_heartbeats(training.uid, current, observed)
        if doubted := {each.node or "" for each in liveness.in_doubt(status, observed, self._clock())}:
            overdue, recheck_at = await self._leases.check(sorted(doubted), self._clock())
            observed = replace(observed, overdue=overdue, recheck_at=recheck_at)
        pods = (*observed.workers, *observed.servers)
        if self._cluster.contact.was_just_away and any(
            liveness.on_down_node(each, observed, self._clock()) for each in pods
        ):
            recheck_at = self._clock() + timedelta(seconds=_POLL_SECONDS)
            observed = replace(observed, api_was_away=True, recheck_at=recheck_at)
        if not status.finished and not training.spec.suspend:
            observed = await self._with_storage_trouble(training, observed)
        lost = (each for each in pods if liveness.on_down_node(each, observed, self._clock()))
        if observed.claim is None and any(training.claim_name in each.claims for each in lost):
            observed = replace(observed, claim=await self._read_claim(training))
        at_rest = training.spec.suspend and not claims.awaits_code(training)
        if status.finished or status.phase == "Running" or at_rest:
            return observed

        if job := queue.held_back(training, status, observed, self._clock()):
            observed = replace(observed, workload=await read_workload(self._cluster, training.namespace, job))
        # Claims and Events are not watched. Beyond the above, only a run that has yet to start needs them.
        claim = observed.claim or (None if status.active_since else await self._read_claim(training))
        job = observed.job(status.attempt)
        stuck = stuck_objects(job, current, claim, self._clock()) if job else []
        warnings = observed.warnings | await self._warnings(training, set(stuck) - observed.warnings.keys())
        contends = status.reason == Reason.YIELDED or any(worker.node for worker in current)
        rivals = self._cache.rivals(training) if contends else ()
        return replace(observed, claim=claim, warnings=warnings, rivals=rivals)

    async def _with_storage_trouble(self, training: Training, observed: Observed) -> Observed:
        """In any phase, while the server is away or the claim too small."""
        now = self._clock()
        if not (server.is_away(training, observed, now) or expansion.shortage(training.status)):
            return observed
        refusal = self._executor.growth_refusal(training.uid, now)
        observed = replace(observed, claim=await self._read_claim(training), growth_refusal=refusal)
        return replace(observed, warnings=await self._warnings(training, server.stuck_objects(observed, now)))

    async def _read_claim(self, training: Training) -> Claim | None:
        name = training.claim_name
        found = await self._cluster.get(ApiKind.CLAIM, training.namespace, name) if name else None
        return Claim.parse(found) if found else None

    async def _warnings(self, training: Training, uids: Iterable[str]) -> dict[str, Note]:
        return {uid: note for uid in uids if (note := await self._newest_warning(training.namespace, uid))}

    def _with_heartbeats(self, run: str, workers: list[WorkerPod], observed: Observed) -> Observed:
        first = next((worker for worker in workers if worker.index == 0), None)
        if (listener := self._heartbeats.follow(run, first)) is None:
            return observed
        listener.doubtful, listener.witnesses = liveness.whom_to_ask(workers, observed, self._clock())
        return replace(
            observed,
            heartbeat=listener.latest,
            unreachable=listener.unreachable,
            answers=dict(listener.answers),
            ever_answered=listener.ever_answered,
        )

    async def _newest_warning(self, namespace: str, uid: str) -> Note | None:
        pages = self._cluster.pages(ApiKind.EVENT, namespace, fieldSelector=f"involvedObject.uid={uid}")
        # The scheduler may write its Event after the failure to attach a volume that followed.
        events = [each async for page in pages for each in page["items"] if each.get("reason") != "Scheduled"]
        newest = max(events, key=lambda event: int(event["metadata"]["resourceVersion"]), default=None)
        return Note.of(newest) if newest and newest.get("reason") in WARNING_EVENTS else None

    def _delay(self, run: str, decided: Plan, now: datetime) -> float | None:
        delays = [max(0.0, (decided.wake_at - now).total_seconds())] if decided.wake_at else []
        if decided.poll:
            self._polling.add(run)
            delays.append(max(_POLL_SECONDS, len(self._polling) / _POLLS_PER_SECOND))
        return min(delays, default=None)


def _is_irreversible(training: Training, decided: Plan) -> bool:
    return bool(decided.actions) or ends_attempt(training.status, decided.status)
