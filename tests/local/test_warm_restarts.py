"""A script that restarts warm sees what it would see after a cold start.

Most scripts here import small libraries that the test installs, and only say that they have taken a step.
"""

import json
import re
import sys
import textwrap
from pathlib import Path
from typing import NamedTuple

import psutil
import pytest

from mnist_supervisor.ranks.spares import SWITCH_VARIABLE
from tests.local.processes import TRAIN, Trainers, script, until

pytestmark = [pytest.mark.patient, pytest.mark.skipif(sys.platform != "linux", reason="spares need Linux")]

_MAIN = """
import time
began = time.time()
import importlib, json, os, pathlib, sys
name = sys.argv[1 + int(os.environ["RANK"])]
is_restart = os.environ["TORCHELASTIC_RESTART_COUNT"] != "0"
case = importlib.import_module(name)
found = {"seen": case.seen, "is_warm": sys.modules[name + "_lib"].IMPORTED < began}
pathlib.Path(name + ".json").write_text(json.dumps(found))
if not is_restart:
    from mnist_runtime.state import SharedRankState
    SharedRankState.open(pathlib.Path(os.environ["MNIST_RANK_CHANNEL"], "state")).mark_step_time(began - 60)
    time.sleep(600)
"""
_HEAD = "import logging, os, random, signal, sys, threading, time, warnings\n"


class Case(NamedTuple):
    script: str
    library: str
    """It is imported as LIB."""
    why_cold: str | None = None
    edit: tuple[str, str] | None = None
    """A file that is written before the kill."""


_SEES = "import LIB; seen = LIB.seen"
_READS = "seen = os.environ.get('COLOR')"
CASES = {
    "sets_a_variable": Case(f"os.environ['COLOR'] = 'red'; {_SEES}; os.environ['COLOR'] = 'blue'", _READS),
    "sets_one_between_imports": Case(
        "import base; os.environ['COLOR'] = 'red'; import LIB; seen = [base.COLOR, LIB.seen]", _READS
    ),
    "removes_a_variable": Case(f"del os.environ['USER']; {_SEES}", "seen = 'USER' in os.environ"),
    "sets_another_value": Case(
        f"os.environ['COLOR'] = str(is_restart); {_SEES}", _READS, "COLOR has another value"
    ),
    "library_sets_a_variable": Case(
        "seen = [os.getenv('COLOR')]; import LIB; seen += [os.getenv('COLOR')]", "os.environ['COLOR'] = 'red'"
    ),
    "library_reads_the_round": Case(
        _SEES, "seen = os.getenv('TORCHELASTIC_RESTART_COUNT')", "it reads TORCHELASTIC_RESTART_COUNT"
    ),
    "library_keeps_the_variables": Case(
        "import LIB; seen = LIB.kept['TORCHELASTIC_RESTART_COUNT']",
        "kept = dict(os.environ)",
        "keeps a copy",
    ),
    "library_lists_the_variables": Case(_SEES, "seen = [k for k, _ in os.environ.items() if k == 'RANK']"),
    "looks_at_modules": Case(
        "import base; seen = ['LIB' in sys.modules, hasattr(base, 'part')]; import LIB; base.part.X",
        "import base.part",
    ),
    "changes_the_path": Case(
        f"sys.path.insert(0, 'more/site-packages'); {_SEES}", "import twice; seen = twice.PLACE"
    ),
    "library_imports_the_project": Case(
        _SEES, "import own; seen = own.X", "imports own, which is the project's"
    ),
    "shadows_later": Case(
        _SEES, "import shadowed; seen = shadowed.X", "shadowed has changed", ("shadowed.py", "X = 'project'")
    ),
    "is_edited": Case(
        "import edited; import LIB; seen = edited.X", "", "edited.py has changed", ("edited.py", "X = 'new'")
    ),
    "is_reinstalled": Case(
        _SEES,
        "from again.inner import X as seen",
        "has changed",
        ("site-packages/again/inner.py", "X = 'new'"),
    ),
    "patches_first": Case(
        f"import base; base.answer = lambda: 'patched'; {_SEES}",
        "import base; seen = base.answer()",
        "base.answer is patched before it",
    ),
    "patches_at_the_restart": Case(
        f"import base\nif is_restart: base.answer = lambda: 'patched'\n{_SEES}",
        "import base; seen = base.answer()",
        "base.answer is patched before it",
    ),
    "library_patches": Case(
        "import base; seen = [base.Thing().answer()]; import LIB; seen += [base.Thing().answer()]",
        "import base; base.Thing.answer = lambda _: 'patched'",
    ),
    "hides_a_module": Case(
        f"sys.modules['base'] = None; {_SEES}",
        "try: import base; seen = True\nexcept ImportError: seen = False",
        "sys.modules['base']",
    ),
    "swaps_its_imports": Case(
        f"if not is_restart: import base\n{_SEES}", "seen = 'base' in sys.modules", "unlike at the last start"
    ),
    "seeds_first": Case(
        "random.seed(1); import LIB; seen = [LIB.drawn, random.random()]",
        "drawn = random.random()",
        "use random's generator",
    ),
    "library_seeds": Case("import LIB; seen = random.random()", "random.seed(2)"),
    "sets_up_logging": Case(
        f"logging.basicConfig(level='INFO'); {_SEES} + [str(type(each)) for each in logging.root.handlers]",
        "seen = [logging.root.level, logging.root.hasHandlers()]",
    ),
    "filters_warnings": Case(
        "warnings.simplefilter('ignore'); import LIB; seen = [each[0] for each in warnings.filters[:2]]",
        "warnings.simplefilter('always')",
    ),
    "changes_its_folder": Case(
        "here = os.getcwd(); os.chdir('more'); import LIB; os.chdir(here); seen = LIB.seen",
        "seen = [os.listdir(), sys.argv[1:], os.path.basename(sys.modules['__main__'].__file__)]",
    ),
    "library_starts_a_thread": Case(
        "seen = threading.active_count(); import LIB",
        "threading.Thread(target=time.sleep, args=[600], daemon=True).start()",
        "it starts a thread",
    ),
    "library_handles_a_signal": Case(
        "signal.signal(signal.SIGUSR1, print); import LIB; seen = str(signal.getsignal(signal.SIGUSR1))",
        "signal.signal(signal.SIGUSR1, repr)",
        "it handles a signal",
    ),
    "looks_at_its_process": Case(
        """
        import LIB, pathlib
        read = lambda name: pathlib.Path("/proc/self", name).read_text()
        first = dict(each.split("=", 1) for each in read("environ").split("\\0") if each)
        first.pop("MNIST_SPARE_FOLDER", None)
        seen = [read("comm"), read("cmdline"), read("oom_score_adj"), first == os.environ, sorted(first)]
        seen += [sys.flags.optimize, sys.stdout.seekable(), os.getsid(0) == os.getpid(), os.nice(0)]
        seen += [sorted(vars(sys.modules["__main__"])), str(signal.getsignal(signal.SIGINT))]
        seen += [os.popen("echo $TORCHELASTIC_RESTART_COUNT").read()]
        """,
        "",
    ),
}
_FILES = {
    "site-packages/base/__init__.py": "import os\nCOLOR = os.getenv('COLOR')\ndef answer(): return 'plain'\n"
    "class Thing:\n    def answer(self): return 'plain'",
    "site-packages/base/part.py": "X = 1",
    "site-packages/twice.py": "PLACE = 'usual'",
    "more/site-packages/twice.py": "PLACE = 'added'",
    "site-packages/shadowed.py": "X = 'installed'",
    "site-packages/again/__init__.py": "",
    "site-packages/again/inner.py": "X = 'older'",
    "own.py": "X = 'own'",
    "edited.py": "X = 'older'",
    "main.py": _MAIN,
}


def start(trainers, cases, *, command=(sys.executable, "-O", "-m", "main"), warm=True):
    """Each case is a rank of one run."""
    files = dict(_FILES)
    for name, case in cases.items():
        source = textwrap.dedent(case.script).replace("LIB", f"{name}_lib")
        files[f"{name}.py"] = f"{_HEAD}from __main__ import is_restart\n{source}"
        files[f"site-packages/{name}_lib.py"] = f"{_HEAD}IMPORTED = time.time()\n{case.library}"
    for name, text in files.items():
        (path := trainers.folder / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    flags = ["--workers", len(cases), "--max-restarts", 2, "--output", "out"]
    variables = {"PYTHONPATH": trainers.folder / "site-packages", SWITCH_VARIABLE: int(warm)}
    variables["PYTHONDONTWRITEBYTECODE"] = 1
    trainer = trainers.start([*TRAIN, *flags, "--", *command, *cases], **variables)
    trainer.wait(lambda: all((trainers.folder / f"{name}.json").exists() for name in cases), "its imports")
    return trainer


def restart(trainer, folder, cases):
    for name, text in (case.edit for case in cases.values() if case.edit):
        (folder / name).write_text(text)
    trainer.ranks()[0].kill()
    trainer.completes()
    return {name: json.loads((folder / f"{name}.json").read_text()) for name in cases}


@pytest.fixture(scope="module")
def restarts(tmp_path_factory):
    """What each case found after a cold restart, and after a warm one, and the log of that."""
    found = []
    for warm in (False, True):
        trainers = Trainers(tmp_path_factory.mktemp("restarts"))
        try:
            trainer = start(trainers, CASES, warm=warm)
            if warm:
                trainer.has_spares_ready(len(CASES))
            found.append(restart(trainer, trainers.folder, CASES))
        finally:
            trainers.kill_all()
    return *found, trainer.log


def test_each_script_sees_what_a_cold_start_shows_it(restarts):
    cold, warm, _ = restarts
    assert {name: each["seen"] for name, each in warm.items()} == {
        name: each["seen"] for name, each in cold.items()
    }
    assert not any(each["is_warm"] for each in cold.values())


def test_only_a_doubt_makes_an_import_cold_and_the_log_names_it(restarts):
    _, warm, log = restarts
    assert {name: each["is_warm"] for name, each in warm.items()} == {
        name: case.why_cold is None for name, case in CASES.items()
    }, log
    for rank, case in enumerate(CASES.values()):
        said = " ".join(
            re.findall(rf"^rank {rank} (?:starts cold|imports (?!mnist_runtime)).*", log, re.MULTILINE)
        )
        assert case.why_cold in said if case.why_cold else not said, log


_PLAIN = {"plain": Case("import LIB; seen = None", "")}


def test_shell_script_starts_cold_and_runs_once_for_each_start(trainers):
    line = f'echo began >> starts; exec {sys.executable} main.py "$0"'
    trainer = start(trainers, _PLAIN, command=["sh", "-c", line])
    assert not restart(trainer, trainers.folder, _PLAIN)["plain"]["is_warm"]
    assert "starting cold: sh runs lines of its own" in trainer.log
    assert (trainers.folder / "starts").read_text() == "began\n" * 2


def test_launcher_starts_warm(trainers):
    trainer = start(trainers, _PLAIN, command=[Path(sys.executable).with_name("torchrun"), "main.py"])
    trainer.has_spares_ready(1)
    assert restart(trainer, trainers.folder, _PLAIN)["plain"]["is_warm"]


def test_spare_that_was_killed_costs_only_a_cold_start(trainers):
    trainer = start(trainers, _PLAIN)
    trainer.has_spares_ready(1)
    (spare := trainer.spares()[0]).kill()
    until(lambda: not spare.is_running(), "the spare's end")
    assert not restart(trainer, trainers.folder, _PLAIN)["plain"]["is_warm"]
    assert "starting cold: the spare process of rank 0 has been ended" in trainer.log
    assert trainer.report.rounds.count == 1


@pytest.mark.parametrize("how", ["kill", "terminate"])
def test_spare_ends_with_its_supervisor(trainers, how):
    trainer = start(trainers, _PLAIN)
    trainer.has_spares_ready(1)
    [spare] = trainer.spares()
    getattr(trainer.process, how)()

    def is_gone():
        try:
            return spare.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    until(is_gone, "the spare's end")


def test_spare_gives_way_when_memory_is_short(trainers):
    """The supervisor reads a file in place of the machine's free memory."""
    (free := trainers.folder / "free").write_text(str(1 << 50))
    (trainers.folder / "site-packages").mkdir()
    (trainers.folder / "site-packages/sitecustomize.py").write_text(
        "import os, pathlib\nif 'RANK' not in os.environ:\n    from mnist_supervisor import host\n"
        f"    host.memory_available = lambda: int(pathlib.Path({str(free)!r}).read_text() or 0)"
    )
    trainer = start(trainers, _PLAIN)
    trainer.has_spares_ready(1)
    [spare] = trainer.spares()
    free.write_text("1000")
    until(lambda: not spare.is_running(), "the spare's end")
    assert not restart(trainer, trainers.folder, _PLAIN)["plain"]["is_warm"]
    assert "starting cold: memory ran short" in trainer.log


def test_script_with_torch_resumes_exactly_after_a_warm_restart(trainers):
    source = Path(__file__).parents[2] / "benchmarks/baselines/long_script.py"
    spec = script(
        str(source),
        "--steps",
        workers=2,
        recovery={"maxRestarts": 1},
        checkpoint={"everySteps": 40, "everySeconds": 0},
    )
    trainer = trainers.local(spec, "--output", "out", **{SWITCH_VARIABLE: 1})
    trainer.has_spares_ready(2)
    spares = trainer.spares()
    trainer.reaches(lambda beat: beat.progress.step > 40 and 3 < beat.progress.step % 40 < 20, "noted steps")
    trainer.ranks()[1].kill()
    beat = trainer.reaches(lambda beat: beat.resume and beat.resume.verdict != "Unchecked", "a verdict")
    assert beat.resume.verdict == "Exact"
    assert trainer.ranks() == spares
    assert "starting warm" in trainer.log
    assert not re.search("starts cold|imports .* itself", trainer.log), trainer.log
