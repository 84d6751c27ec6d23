"""Runs with one planted cause, or none. The first finding or the reason must name it."""

import contextlib
import json
import os
import random
import re
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.file_server import serve_files
from tests.local.preloaded import Parents
from tests.local.processes import Trainers, script
from tests.s3_proxy import s3_proxy
from tests.s3_server import S3Server
from tests.soak.campaign import CODE
from tests.soak.forked import FRAMEWORKS
from tests.soak.project import VARIABLES

HEALTHY = ("nothing", "long evaluation", "compiling", "download", "sleep")
FINDINGS = {
    "slow rank": ("Straggler", "computes 1.[123] times as long"),
    "slow input on one rank": ("Straggler", "for its data"),
    "slow input": ("SlowInput", r"num_workers=\d"),
    "throttling": ("CpuThrottled", "CPU limit of 0.2 cores"),
    "slow storage": ("SlowSaving", "the storage takes"),
    "leak": ("MemoryGrowth", "will reach"),
    "passing NaN": ("NonFinite", "did not when it was taken again"),
}
HANGS = (
    *("hang on a lock", "hang by SIGSTOP", "hang in another collective", "hang in a spin"),
    *("hang in a loader's worker", "hang before the first step"),
)
CAUSES = (*HEALTHY, *FINDINGS, "real NaN", *HANGS)
_STYLES = ("unchanged", "steps", "recipe", "trainer", "lightning")
_NOT_IN = {
    "recipe": (
        "slow input",
        "slow input on one rank",
        "hang in a loader's worker",
        "hang before the first step",
    ),
    "unchanged": ("slow storage",),
    **dict.fromkeys(("trainer", "lightning"), ("hang before the first step",)),
}
_OF_ONE_RANK = ("slow rank", "slow input on one rank", "passing NaN")
_TRAINING_SECONDS = 13
_RIGHT_SHARE = 0.97


def draw(seed, cause=None, style=None):
    """Seeds that follow one another go through all causes."""
    chance, cause = random.Random(seed), cause or CAUSES[seed % len(CAUSES)]
    seconds, ranks = chance.choice((0.04, 0.06, 0.1)), chance.choice((2, 2, 3))
    steps = round((3 if "NaN" in cause else _TRAINING_SECONDS) / seconds)
    workers = 1 if "loader" in cause else 0 if "input" in cause else chance.choice((0, 0, 1))
    return {
        "cause": cause,
        "style": style or chance.choice([each for each in _STYLES if cause not in _NOT_IN.get(each, ())]),
        "ranks": ranks,
        "rank": 0 if cause == "long evaluation" else chance.randrange(ranks),
        "seconds": seconds,
        "steps": steps,
        "at": chance.randrange(10, min(steps - 5, 60)),
        "severity": chance.uniform(0.5, 1.5),
        "pause": chance.uniform(5, 25),
        "loader_workers": workers,
    }


def start(trainers, plan, *flags, **variables):
    spec = {"workers": plan["ranks"]}
    if plan["cause"] == "hang in a spin":  # which is never certain, and would get five minutes
        spec["recovery"] = {"stallTimeoutSeconds": 20}
    if plan["cause"] == "slow storage":
        spec["checkpoint"] = {"everySeconds": 3}
    if plan["style"] == "recipe":
        recipe = {"model": "plant:Net", "data": {"factory": "plant:data"}, "maxSteps": plan["steps"]}
        spec["recipe"] = recipe | {"globalBatchSize": 6, "epochs": 1}
    else:
        spec = script(str(CODE / "planted.py"), **spec)
    variables |= VARIABLES | {"PLANT": json.dumps(plan), "PYTHONPATH": CODE}
    return trainers.local(spec, *flags or ("--output", "out"), **variables)


def mistake(plan, trainer):
    """What is wrong with how the run has ended, if anything."""
    trainer.exit_code()
    cause, report = plan["cause"], trainer.report
    findings = (report.result and report.result.findings) or []
    said = f"{report.reason}: {report.message}; findings: {[each.to_json() for each in findings]}"
    if cause in HEALTHY:
        was_found = re.search(r"(?m)^(Straggler|Slow\w+|CpuThrottled|\w*Memory\w*):|^restarting", trainer.log)
        is_right = report.reason == "Completed" and not findings and not was_found
    elif cause in HANGS:
        is_right = report.reason == "Stalled" and ("collective" in cause or report.culprit == plan["rank"])
    elif cause == "real NaN":
        is_right = report.reason == "NonFiniteLoss" and f"first on rank {plan['rank']}" in report.message
    else:
        kind, words = FINDINGS[cause]
        is_right = findings and findings[0].kind == kind and re.search(words, findings[0].message)
        is_right = is_right and (cause not in _OF_ONE_RANK or findings[0].rank == plan["rank"])
    return None if is_right else said


def weights(trainer):
    return trainer.completes().weights_sha256 or re.findall(r"(?m)^weights .*", trainer.log)[-1]


def check_passing_nan_changes_nothing(trainers, plan, disturbed):
    calm = start(trainers, plan | {"cause": "nothing", "seconds": 0}, "--output", "calm")
    assert weights(disturbed) == weights(calm), f"a passing NaN has changed the weights of {plan}"


@contextlib.contextmanager
def cpu_limit(name):
    """Gives two functions: to put a trainer into a cgroup below our own, and to limit that. For cgroup v1."""
    own = re.search(r"(?m)^\d+:(?:[^:]*,)?cpu(?:,[^:]*)?:/(.*)$", Path("/proc/self/cgroup").read_text())
    (group := Path("/sys/fs/cgroup/cpu", own[1], f"mnist-{name}")).mkdir()

    def enter(trainer):
        (group / "cgroup.procs").write_text(str(trainer.process.pid))

    try:
        yield enter, lambda quota: (group / "cpu.cfs_quota_us").write_text(str(quota))
    finally:
        while (group / "cgroup.procs").read_text():
            time.sleep(0.1)
        group.rmdir()


class Campaign:
    def __init__(self, folder, parents, servers):
        self._folder, self._parents = folder, parents
        (folder / "file").write_bytes(bytes(1 << 20))
        self._url = servers.enter_context(serve_files(folder)).url + "/file"
        server = S3Server("127.0.0.1", folder / "s3")
        servers.callback(server.stop)
        server.start()
        proxy = servers.enter_context(s3_proxy(server))
        proxy.quirk = _slow_checkpoints
        self._s3 = server.environment() | dict.fromkeys(
            ("AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3"), proxy.endpoint
        )

    def run(self, seed):
        plan = draw(seed) | {"url": self._url}
        (folder := self._folder / str(seed)).mkdir()
        with contextlib.ExitStack() as cleanup:
            trainers = Trainers(folder, self._parents)
            if plan["cause"] == "throttling":
                trainers.parents = None  # so that it is in the cgroup before it has read its limits
                enter, limit = cleanup.enter_context(cpu_limit(f"{os.getpid()}-{seed}"))
                limit(200_000)
            cleanup.callback(trainers.kill_all)
            if plan["cause"] == "slow storage":
                trainer = start(trainers, plan, "--output", f"s3://{S3Server.bucket}/{seed}", **self._s3)
            else:
                trainer = start(trainers, plan)
            if plan["cause"] == "throttling":
                enter(trainer)
                trainer.passes_step(1)
                limit(20_000)
            wrong = mistake(plan, trainer)
            if plan["cause"] == "passing NaN" and not wrong:
                check_passing_nan_changes_nothing(trainers, plan, trainer)
        print(f"{seed}: {plan['cause']}, {plan['style']}: {wrong or 'right'}", flush=True)
        return plan, wrong


def _slow_checkpoints(request, forward):
    if request.method == "PUT" and request.path.endswith(".ckpt"):
        time.sleep(3)
    return forward(request)


def soak(folder, count, *, seed=0, jobs=4):
    with contextlib.ExitStack() as servers, ThreadPoolExecutor(jobs) as pool:
        campaign = Campaign(folder, servers.enter_context(contextlib.closing(Parents(*FRAMEWORKS))), servers)
        outcomes = list(pool.map(campaign.run, range(seed, seed + count)))
    runs, wrong = (
        Counter(plan["cause"] for plan, said in outcomes if said or every) for every in (True, False)
    )
    summary = "\n".join(f"{cause}: {runs[cause] - wrong[cause]} of {runs[cause]} right" for cause in runs)
    assert not wrong.keys() & HEALTHY, f"\n{summary}\na healthy run had a finding, or was stopped"
    assert count - wrong.total() >= _RIGHT_SHARE * count, f"\n{summary}\ntoo few were right"
    return f"{summary}\n{count - wrong.total()} of {count} right"
