"""A script's state goes through its files into a fresh start of the same script."""

import argparse
import collections
import enum
import io
import itertools
import json
import subprocess
import sys
import threading
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

from mnist_runtime.errors import RunError
from mnist_runtime.saving import pickling, variables
from mnist_runtime.saving.files import StateReader, StateWriter
from mnist_runtime.saving.script_state import ScriptState
from mnist_runtime.saving.tensors import divide
from mnist_runtime.saving.variables import is_own
from tests.programs import oldest_python


class Starts:
    """Calls a script twice. Its `loop` yields 0 to 2 and saves, and then restores and yields 3 to 5."""

    def __init__(self, folder):
        self.folder, self.said = folder, []

    def undisturbed(self, script):
        torch.manual_seed(0)
        return script(lambda **_: range(6))

    def resumed(self, script):
        for loop in (self._first, self._second):
            torch.manual_seed(0)
            outcome = script(loop)
        return outcome

    def _state(self, asked):
        return ScriptState("tests", [sys._getframe(2)], asked, {}, None, self.said.append)

    def _first(self, **asked):
        state, writer = self._state(asked), StateWriter(0, 0)
        yield from range(3)
        record = {"state": state.save(writer, []), "world_size": 1}
        tensors = writer.tensors()
        writer.locations = tensors.take(divide([tensors.offer(alone=True)])[0])
        with (self.folder / writer.tensors_file).open("wb") as file:
            tensors.write(file)
        (self.folder / writer.layout_file).write_bytes(writer.layout(record))

    def _second(self, **asked):
        reader = StateReader(self.folder.joinpath, 0, 0, resized=False)
        self._state(asked).restore(reader, is_own=True, resized=False, at_top=False)
        yield from range(3, 6)


@pytest.fixture
def starts(tmp_path):
    return Starts(tmp_path)


def learn(model, optimizer, inputs):
    optimizer.zero_grad()
    model(inputs).square().sum().backward()
    optimizer.step()


def weights(model):
    return [each.tolist() for each in model.parameters()]


class Counting(nn.Conv2d):
    calls = frozenset()

    def get_extra_state(self):
        return self.calls

    def set_extra_state(self, state):
        self.calls = state


def test_state_goes_into_a_fresh_fused_optimizer_with_channels_last(starts):
    def script(loop):
        model = Counting(2, 3, 2).to(memory_format=torch.channels_last)
        model.unused = nn.Parameter(torch.randn(300, 300).bfloat16().t())
        optimizer = torch.optim.AdamW(model.parameters(), fused=True)
        plan = torch.optim.lr_scheduler.MultiStepLR(optimizer, [4])
        for _ in loop():
            learn(model, optimizer, torch.arange(18.0).view(1, 2, 3, 3))
            model.calls |= {len(model.calls)}
            model.unused.data[0, 1] += 1
            optimizer.step()
            plan.step()
        return weights(model), model.calls, [each.stride() for each in model.parameters()]

    assert starts.resumed(script) == starts.undisturbed(script)


Phase = enum.Enum("Phase", "WARM HOT")
Pair = collections.namedtuple("Pair", "number tensor")
VALUES = {
    "sparse": lambda n: (torch.eye(3) * n).to_sparse(),
    "compressed": lambda n: (torch.eye(3) * n).to_sparse_csr(),
    "quantized": lambda n: torch.quantize_per_tensor(torch.arange(4.0) * n, 0.5 * n, n, torch.qint8),
    "complex": lambda n: torch.tensor([1 + 2j, 3j]).mul(n).conj(),
    "bool": lambda n: torch.arange(5) > n,
    "float8": lambda n: torch.full((3,), n).to(torch.float8_e4m3fn),
    "growing": lambda n: torch.ones(n - 1, 2),
    "another type": lambda n: torch.full((2,), n / 3, dtype=torch.float64 if n > 1 else torch.int8),
    "strided": lambda n: torch.arange(24.0).view(4, 6)[1::2, ::3] * n,
    "expanded": lambda n: torch.tensor(n).expand(3, 2),
    "parameter": lambda n: nn.Parameter(torch.ones(2) * n),
    "array": lambda n: np.arange(6).reshape(2, 3).T * n,
    "array of objects": lambda n: np.array([{"n": n}, None]),
    "array of text": lambda n: np.array(["a" * n]),
    "numpy number": np.float16,
    "enum": Phase,
    "named tuple": lambda n: Pair(n, torch.tensor(n)),
    "namespace": lambda n: argparse.Namespace(n=n, path=Path(str(n))),
    "deque": lambda n: collections.deque(range(n + 2), maxlen=3),
    "counter": lambda n: collections.Counter("ab" * n),
    "set": lambda n: {n, 7},
    "size and dtype": lambda n: (torch.Size([n]), torch.float16),
    "bytearray": bytearray,
}


def test_optimizer_keeps_the_tensors_that_a_captured_step_would_use(starts):
    def script(loop):
        model = nn.Linear(2, 2)
        optimizer = torch.optim.AdamW(model.parameters())
        learn(model, optimizer, torch.ones(2))
        captured = [each.data_ptr() for own in optimizer.state.values() for each in own.values()]
        for _ in loop(model=model, optimizer=optimizer):
            learn(model, optimizer, torch.ones(2))
        assert captured == [each.data_ptr() for own in optimizer.state.values() for each in own.values()]
        return weights(model)

    assert starts.resumed(script) == starts.undisturbed(script)


class Summing(torch.optim.Optimizer):
    """All its sums begin as one tensor."""

    def __init__(self, parameters):
        super().__init__(parameters, {})
        zero = torch.zeros(())
        self.state.update({each: {"sum": zero} for each in self.param_groups[0]["params"]})

    def step(self):
        for parameter, own in self.state.items():
            own["sum"] = own["sum"] + parameter.grad.sum()
            parameter.data -= own["sum"] / 100


def test_state_that_begins_as_one_tensor_comes_back_as_several(starts):
    def script(loop):
        model = nn.Linear(2, 2)
        optimizer = Summing(model.parameters())
        for _ in loop(model=model, optimizer=optimizer):
            learn(model, optimizer, torch.ones(2))
        return weights(model)

    assert starts.resumed(script) == starts.undisturbed(script)


def described(value):
    if isinstance(value, torch.Tensor):
        dense = value.dequantize() if value.is_quantized else value.to_dense()
        return type(value), value.dtype, value.layout, value.shape, value.requires_grad, dense.tolist()
    return type(value), repr(value)


@pytest.mark.filterwarnings("ignore")  # torch calls some of these tensors beta, and others deprecated
@pytest.mark.parametrize("make", VALUES.values(), ids=VALUES)
def test_what_torch_save_takes_is_kept(starts, make):
    def script(loop):
        held, named = {"value": make(1)}, make(1)
        for step in loop(held=held, named=named):
            if step == 1:
                held["value"], named = make(2), make(2)
        return described(held["value"]), described(named)

    torch.save(make(2), io.BytesIO())
    assert starts.resumed(script) == (described(make(2)),) * 2


CHANGED_IN_PLACE = {
    "dense": (lambda: torch.ones(3), lambda each: each.mul_(2)),
    "through data": (lambda: torch.ones(3), lambda each: each.data.mul_(2)),
    "resized": (lambda: torch.ones(0), lambda each: each.resize_(len(each) + 1).fill_(len(each))),
    "complex": (lambda: torch.ones(3) * 1j, lambda each: each.mul_(1 + 1j)),
    "sparse": (lambda: torch.eye(3).to_sparse(), lambda each: each.add_(torch.ones(3, 3).to_sparse())),
    "compressed": (
        lambda: torch.eye(3).to_sparse_csr(),
        lambda each: each.add_(torch.ones(3, 3).to_sparse_csr()),
    ),
    "quantized": (lambda: VALUES["quantized"](1), lambda each: each.copy_(each.dequantize() + 1)),
    "array": (lambda: np.ones(3), lambda each: each.__imul__(2)),
    "masked array": (lambda: np.ma.array([1, 2], mask=[0, 1]), lambda each: each.__imul__(2)),
    "bytearray": (bytearray, lambda each: each.append(1)),
    "iterator": (lambda: itertools.count(), next),
}
if sys.version_info >= (3, 14):  # which no longer pickles it
    del CHANGED_IN_PLACE["iterator"]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("make", "change"), CHANGED_IN_PLACE.values(), ids=CHANGED_IN_PLACE)
def test_value_in_state_that_is_changed_in_place_is_kept(starts, make, change):
    def script(loop):
        value = make()
        for _ in loop(value=value):
            change(value)
        return described(value)

    assert starts.resumed(script) == starts.undisturbed(script)


def test_few_changed_elements_of_large_arrays_are_kept(starts):
    def script(loop):
        array, tensor = np.zeros(2 << 20), torch.zeros(2 << 20)
        for step in loop():
            array[step + 1] = tensor.data[step + 1] = 1
        return array.sum(), tensor.sum()

    assert starts.resumed(script) == (6, 6)


def test_data_that_the_loop_only_reads_is_not_stored(starts):
    def script(loop):
        data, total = torch.ones(1 << 20), 0.0
        for step in loop():
            total += data[step].item()
        return total

    assert starts.resumed(script) == 6
    assert sum(each.stat().st_size for each in starts.folder.iterdir()) < 10_000


@pytest.mark.parametrize("number", [float, np.float32, torch.tensor])
def test_best_score_that_only_a_function_reads_is_kept(starts, number):
    def script(loop):
        best = 0

        def improves(score):
            nonlocal best
            before, best = best, max(best, score)
            return score > before

        improved = []
        for step in loop():
            if improves(number(1 / (1 + step))):
                improved.append(step)
        return improved

    assert starts.resumed(script) == [0]


class Guarded:
    def __init__(self):
        self.lock, self.count = threading.Lock(), 0


class GuardedAndPicklable(Guarded):
    def __getstate__(self):
        return {"count": self.count}


def counting_script(make):
    def script(loop):
        counter = make()
        for _ in loop(counter=counter):
            with counter.lock:
                counter.count += 1
        return counter.count

    return script


def test_object_that_leaves_a_part_out_of_its_pickle_is_kept(starts):
    assert starts.resumed(counting_script(GuardedAndPicklable)) == 6


@pytest.mark.parametrize("make", [Guarded, threading.Lock])
def test_state_that_torch_save_refuses_is_refused_before_the_first_step(starts, make):
    with pytest.raises(RunError, match=r"cannot save counter.*lock"):
        starts.resumed(counting_script(make))


class Trainer:
    """Its `state_dict` lacks the schedule and the count, and its `load_state_dict` makes a new iterator."""

    def __init__(self):
        self.model, self.updates, self.at, self.scales = nn.Linear(2, 1), 0, 0, itertools.count()
        self.optimizer = torch.optim.Adam(self.model.parameters())
        self.schedule = torch.optim.lr_scheduler.StepLR(self.optimizer, 2)

    def state_dict(self):
        return {"model": self.model.state_dict(), "at": self.at}

    def load_state_dict(self, state):
        self.model.load_state_dict(state["model"])
        self.at, self.scales = state["at"], itertools.count(state["at"])

    def fit(self, loop):
        for _ in loop():
            self.at, self.updates = next(self.scales) + 1, self.updates + 1
            learn(self.model, self.optimizer, torch.ones(2) * self.at)
            self.schedule.step()
        return weights(self.model), self.updates


def test_what_a_hand_written_state_dict_lacks_is_kept(starts):
    def script(loop):
        return Trainer().fit(loop)

    assert starts.resumed(script) == starts.undisturbed(script)


def test_meter_and_moving_average_of_a_library_are_kept(starts):
    class Meter:
        __module__ = "numpy"

        def __init__(self, model):
            self.average, self.count = model, 0

    def script(loop):
        meter = Meter(nn.Linear(2, 1).requires_grad_(False))
        for _ in loop():
            meter.count += 1
            meter.average.weight.add_(meter.count)
        return weights(meter.average), meter.count

    assert starts.resumed(script) == starts.undisturbed(script)


def test_layer_and_parameter_that_the_loop_replaces_are_kept(starts):
    def script(loop):
        model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 1))
        optimizer = torch.optim.Adam(model.parameters())
        for step in loop():
            if step == 1:
                model[0].bias, model[1] = nn.Parameter(torch.zeros(2)), nn.Linear(2, 3)
                optimizer = torch.optim.Adam(model.parameters())
            learn(model, optimizer, torch.ones(2))
        return weights(model)

    assert starts.resumed(script) == starts.undisturbed(script)


def test_lambda_over_a_variable_of_the_loop_is_left_out_and_not_frozen(starts):
    def script(loop):
        optimizer, schedule = torch.optim.SGD(nn.Linear(1, 1).parameters()), None
        for step in loop():
            schedule = schedule or torch.optim.lr_scheduler.LambdaLR(optimizer, lambda _: step)  # noqa: B023
        return schedule.lr_lambdas[0](0)

    assert starts.resumed(script) == 5
    assert "steps() leaves out schedule" in starts.said[0]


def test_code_of_another_python_is_not_loaded(monkeypatch):
    packed = pickling.dumps([{"rate": lambda step: step / 2}, "next"], lambda _: None)
    assert pickling.loads(packed, None)[0]["rate"](3) == 1.5
    monkeypatch.setattr(pickling, "MAGIC_NUMBER", b"else")
    assert pickling.loads(packed, None) == ["next"]


@pytest.mark.parametrize("python", [lambda: sys.executable, oldest_python], ids=["this", "oldest"])
def test_variables_of_a_loop_are_read_from_its_bytecode(python):
    script = Path(__file__).parents[2] / "local/scripts/state/variables.py"
    found = json.loads(subprocess.check_output([python(), "-I", script, variables.__file__]))

    assert found["plain"] == {
        "read": ["after", "carried", "fresh", "in_branch", "rate"],
        "assigned": ["carried", "fresh", "in_branch"],
        "live": ["after", "carried", "in_branch", "rate"],
    }
    assert found["guarded"]["assigned"] == ["cleanup", "tries"]
    assert found["guarded"]["live"] == ["cleanup", "scale", "shared", "tries"]
    assert {"total", "last"} & {*found["module"]["live"]} == {"total"}
    assert (found["values"], found["total"]) == ([[10, 20], [6, [0, 2], 7]], 3)
    assert [found[how] for how in ("break", "return", "raise")] == [True, True, False]


def test_library_that_pip_has_put_into_any_folder_is_not_the_scripts_own(tmp_path, monkeypatch):
    for folder in ("installed_beside", "installed_beside-1.0.dist-info", "written_beside"):
        (tmp_path / folder).mkdir()
    own = {}
    for name in ("installed_beside", "written_beside"):
        monkeypatch.setitem(sys.modules, name, SimpleNamespace(__path__=[str(tmp_path / name)]))
        own[name] = is_own(f"{name}.part", str(tmp_path / name / "part.py"), "__main__")
    assert own == {"installed_beside": False, "written_beside": True}
