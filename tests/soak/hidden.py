"""Scripts with state that the runtime cannot find. Each resumes wrongly, and `verify` must say so."""

from tests.soak.project import Project, start_command

_SCRIPT = """\
import itertools
import os
import random

import torch
from torch.utils.data import DataLoader

import faults
import mnist_runtime as run

{definitions}

class Samples:
    def __init__(self):
        self.rows = torch.randn(32, 4)

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return self.rows[index]{in_batch}


{seeding}
model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Dropout(0.1), torch.nn.Linear(8, 4))
optimizer = torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.9)
loader = DataLoader(Samples(), batch_size=4, shuffle=True)
for step, x in run.steps(loader, epochs=3):
    loss = (model(x) - x).square().mean(){in_step}
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    run.log(loss=loss)
    faults.tick()
"""

# Each defines `advance()`, which gives another number with every call.
KINDS = {
    "global of a helper": """
calls = 0

def advance():
    global calls
    calls += 1
    return calls
""",
    "closure": """
def counter():
    calls = 0

    def advance():
        nonlocal calls
        calls += 1
        return calls

    return advance

advance = counter()
""",
    "attribute of a function": """
def advance():
    advance.calls += 1
    return advance.calls

advance.calls = 0
""",
    "attribute of a class": """
class Warmup:
    calls = 0

def advance():
    Warmup.calls += 1
    return Warmup.calls
""",
    "default argument": """
def advance(calls=[]):
    calls.append(None)
    return len(calls)
""",
    "itertools.count": """
calls = itertools.count(1)

def advance():
    return next(calls)
""",
    "suspended generator": """
def ramp():
    yield from range(1, 10**9)

levels = ramp()

def advance():
    return next(levels)
""",
    "global of another module": """
import settings

def advance():
    settings.calls += 1
    return settings.calls
""",
    "random generator in a closure": """
def drawer():
    chance = random.Random(0)
    return lambda: chance.uniform(1, 10)

advance = drawer()
""",
    "environment variable": """
def advance():
    os.environ["CALLS"] = str(int(os.environ.get("CALLS", 0)) + 1)
    return int(os.environ["CALLS"])
""",
}
IN_THE_BATCH = ("environment variable",)
"""The kinds that change the data, and leave the step's code alone."""

_FACTOR = " * (1 + 1 / advance())"


def clean_project(folder, *, seeded=True):
    seeding = "torch.manual_seed(0)" if seeded else ""
    return Project(folder, _SCRIPT.format(definitions="", in_batch="", in_step="", seeding=seeding))


def hiding_project(folder, kind, start=start_command):
    in_batch, in_step = (_FACTOR, "") if kind in IN_THE_BATCH else ("", _FACTOR)
    source = _SCRIPT.format(
        definitions=KINDS[kind].lstrip(), in_batch=in_batch, in_step=in_step, seeding="torch.manual_seed(0)"
    )
    project = Project(folder, source, start)
    project.script.with_name("settings.py").write_text("calls = 0\n")
    return project


def check_verify_fails(folder, kind):
    code, output = hiding_project(folder, kind).verify()
    assert (code, "does not resume exactly" in output) == (1, True), f"{kind}: exit code {code}\n{output}"


def soak(folder):
    for number, kind in enumerate(KINDS):
        check_verify_fails(folder / str(number), kind)
        print(f"verify finds: {kind}", flush=True)
    return f"{len(KINDS)} kinds of hidden state"
