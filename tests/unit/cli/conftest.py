"""The plugin in this process, with a table of answers in kubectl's place."""

import json
import time
from types import SimpleNamespace

import pytest

from mnist_cli.__main__ import run
from mnist_client.kube.kubectl import Kubectl


class Cluster:
    """`answers` maps the start of a command line to an object, an exception, or a function that gives one."""

    def __init__(self):
        self.answers, self.calls = {}, []

    def answer(self, kubectl, arguments, given):
        line = " ".join(arguments)
        self.calls.append(SimpleNamespace(line=line, flags=dict(kubectl.flags), given=given))
        starts = [start for start in self.answers if line.startswith(start)]
        assert starts, f"unexpected: kubectl {line}"
        answer = self.answers[max(starts, key=len)]
        answer = answer(given) if callable(answer) else answer
        if isinstance(answer, Exception):
            raise answer
        return answer if isinstance(answer, str) else json.dumps(answer)

    @property
    def created(self):
        return [call.given for call in self.calls if call.line.startswith("create")]


@pytest.fixture
def cluster(monkeypatch):
    cluster = Cluster()
    monkeypatch.setattr(Kubectl, "run", lambda self, *args, given=None: cluster.answer(self, args, given))
    return cluster


@pytest.fixture
def clock(monkeypatch):
    """Sleeping only moves it on."""
    clock = SimpleNamespace(now=1000.0)
    monkeypatch.setattr(time, "monotonic", lambda: clock.now)
    monkeypatch.setattr(time, "sleep", lambda seconds: setattr(clock, "now", clock.now + seconds))
    return clock


@pytest.fixture
def plugin(cluster, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def call(*arguments, code=0):
        returned, printed = run([*map(str, arguments)]), capsys.readouterr()
        assert returned == code, printed
        return printed

    return call
