import contextlib
import gzip
import io
import json
import os
import signal
import threading
import time
from pathlib import Path

import pytest

from mnist_api.names import PROFILE_MODULE
from mnist_client.kube.connection import ClusterError
from mnist_client.kube.kubectl import Kubectl
from tests.unit.cli.samples import pod, run

TRACE = gzip.compress(b'{"traceEvents": []}')


@pytest.fixture
def workers(cluster):
    """Three workers of two ranks, of which the last is not running."""
    findings = [{"kind": "Straggler", "rank": rank, "message": "slow"} for rank in (3, 9)]
    cluster.answers["get mnist"] = run(spec={"workers": 3, "gpusPerWorker": 2}, findings=findings)
    cluster.answers["get pods"] = {"items": [pod(0, "a"), pod(1, "b"), pod(2, "c", "waiting")]}


@pytest.fixture
def ranks(workers, monkeypatch):
    """Gives each rank its answer, once all of them have been asked."""

    def answer_with(answers):
        asked, all_asked = [], threading.Barrier(len(answers) or 1)

        @contextlib.contextmanager
        def execute(_, name, *command):
            asked.append((name, *command))
            all_asked.wait(30)
            answer = answers[int(command[-1])]
            yield io.BytesIO(answer if isinstance(answer, bytes) else TRACE[:9])
            if isinstance(answer, Exception):
                raise answer

        monkeypatch.setattr(Kubectl, "execute", execute)
        return asked

    return answer_with


def test_rank_0_and_the_blamed_one_are_recorded_at_once_and_no_file_is_replaced(plugin, ranks, monkeypatch):
    monkeypatch.setattr(time, "strftime", lambda _: "NOW")
    asked = ranks({0: TRACE, 3: TRACE})
    (mine := Path("demo-NOW-rank3.pt.trace.json.gz")).write_text("mine")
    printed = plugin("profile", "demo")
    assert sorted(asked) == [
        ("pod-0", "python", "-m", PROFILE_MODULE, "5", "0"),
        ("pod-1", "python", "-m", PROFILE_MODULE, "5", "3"),
    ]
    files = ["demo-NOW-rank0.pt.trace.json.gz", "demo-NOW-rank3-2.pt.trace.json.gz"]
    assert printed.out == f"rank 0: {files[0]}\nrank 3: {files[1]}\n"
    assert "perfetto" in printed.err
    kept = {file.name: file.read_bytes() for file in Path().iterdir()}
    assert kept == dict.fromkeys(files, TRACE) | {mine.name: b"mine"}


def test_rank_that_fails_leaves_no_file_and_the_others_keep_theirs(plugin, ranks):
    ranks({1: TRACE, 2: ClusterError("rank 2 took no step: see why")})
    printed = plugin(
        "profile", "demo", *(f"--rank={rank}" for rank in (1, 2, 4)), "--to=a/b", "-ojson", code=1
    )
    [file] = Path("a/b").iterdir()
    assert json.loads(printed.out) == {"traces": [{"rank": 1, "file": str(file)}], "unansweredRanks": [2, 4]}
    assert "rank 2 took no step" in printed.err
    assert "the worker of rank 4 is not running" in printed.err


@pytest.mark.parametrize(
    ("flags", "answer", "words"),
    [
        (["--rank=6"], TRACE, "has no rank 6: choose one from 0 to 5"),
        (["--to=/dev/null/a"], TRACE, "cannot write to /dev/null/a"),
        ([], ClusterError("Error from server (Forbidden): no"), "create pods/exec"),
        ([], ClusterError(f"python: No module named {PROFILE_MODULE}"), "too old to give a profile"),
        ([], TRACE[:-3], "cut short or damaged"),
        ([], b"", "cut short or damaged"),
    ],
)
def test_without_a_trace_one_line_says_why(plugin, ranks, flags, answer, words):
    ranks({0: answer})
    assert words in plugin("profile", "demo", "--rank=0", *flags, code=1).err.splitlines()[-1]
    assert not list(Path().iterdir())


def test_steps_are_bounded_and_a_worker_must_run(plugin, workers, cluster):
    assert "1<=x<=200" in plugin("profile", "demo", "--steps=201", code=2).err
    cluster.answers["get pods"] = {"items": []}
    assert "no worker of demo is running" in plugin("profile", "demo", code=1).err


def test_interrupt_ends_the_exec_and_leaves_no_file(plugin, workers, monkeypatch, tmp_path_factory):
    kubectl = tmp_path_factory.mktemp("bin") / "kubectl"
    kubectl.write_text(f"#!/bin/sh\nprintf half\nkill -INT {os.getpid()}\nexec sleep 600\n")
    kubectl.chmod(0o755)
    monkeypatch.setenv("PATH", str(kubectl.parent), prepend=os.pathsep)
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    try:
        plugin("profile", "demo", "--rank=0", code=130)
    finally:
        signal.signal(signal.SIGINT, before)
    assert not list(Path().iterdir())
