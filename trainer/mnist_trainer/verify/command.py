"""Trains a script for a short while, undisturbed and with kills, and compares every step."""

import json
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from mnist_api.failure import TrainingError, invalid_config
from mnist_api.reasons import PERMANENT, Reason
from mnist_api.resume import remedy
from mnist_api.worker import Report, exit_code
from mnist_runtime.channel import STEPS_WITHOUT_LOOP, TRAINS_ON_FILE, TRIAL_VARIABLE
from mnist_trainer.config import stated_manifest
from mnist_trainer.flags import Parser, override, parse_flags
from mnist_trainer.verify.project_copy import ProjectCopy
from mnist_trainer.verify.trace import MISSING, Trace, first_difference

_EPOCHS = 3
_SHOWN_LINES = 25
_INEXACT = "the script does not resume exactly"
_TRAINS_ON = (
    f"\nit then trains on outside steps(), and was ended after {STEPS_WITHOUT_LOOP} such steps, so nothing "
    "later was tried: put steps() around that loop too, or a restart repeats all of it"
)
_DESCRIPTION = (
    "Says whether a script with steps() resumes exactly. It trains a few short epochs undisturbed, and again "
    "with kills, each time in a copy of this folder. It takes mnist-train's flags too, such as --workers."
)


class _Trial(NamedTuple):
    trace: Trace
    report: Report | None
    log: str
    trains_on: bool

    @property
    def failure(self) -> str | None:
        if self.report is None:
            return "mnist-train ended without a word"
        has_finished = self.report.reason in (Reason.COMPLETED, Reason.ACCURACY_TOO_LOW)
        return None if has_finished else self.report.message


def main(arguments: list[str]) -> int:
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the copy is removed
    try:
        batches, arguments = _parse(arguments)
        with tempfile.TemporaryDirectory(prefix="mnist-verify-", ignore_cleanup_errors=True) as scratch:
            is_exact, verdict = _Trials(arguments, Path(scratch), batches).judge()
    except TrainingError as error:
        print(f"error: {error.message}", file=sys.stderr)
        return exit_code(error.reason)
    except KeyboardInterrupt:
        return exit_code(Reason.INTERRUPTED)
    print(verdict)
    return 0 if is_exact else 1


def _parse(arguments: list[str]) -> tuple[int, list[str]]:
    """The batches of an epoch, and the arguments for mnist-train."""
    parser = Parser(
        prog="mnist-train verify",
        usage="%(prog)s [flags] -- COMMAND...",
        description=_DESCRIPTION,
        allow_abbrev=False,
    )
    parser.add_argument(
        "--batches", type=int, default=16, metavar="N", help="of each epoch, at most (default: 16)"
    )
    end = arguments.index("--") if "--" in arguments else len(arguments)
    own, rest = parser.parse_known_args(arguments[:end])
    if own.batches < 4:
        parser.error("--batches must be 4 or more")
    flags = parse_flags(arguments := [*rest, *arguments[end:]])
    spec = override(stated_manifest(flags).spec, flags)
    if not spec.script:
        parser.error("verify needs a script's command after --, such as python train.py")
    if flags.output or flags.overwrite or flags.report or spec.resume_from:
        parser.error(
            "verify starts afresh and keeps nothing, so it takes no --output, --report or resumeFrom"
        )
    if flags.file and not flags.file.resolve().is_relative_to(Path.cwd().resolve()):
        raise invalid_config(
            f"verify copies the current folder, and {flags.file} is not in it: run it beside that"
        )
    return own.batches, arguments


class _Trials:
    def __init__(self, arguments: list[str], scratch: Path, batches: int) -> None:
        self._arguments, self._scratch, self._batches = arguments, scratch, batches
        self._copy = ProjectCopy(Path.cwd(), scratch)

    def judge(self) -> tuple[bool, str]:
        calm = self._run_undisturbed("training undisturbed")
        saves = _saves(calm.trace)
        killed = self._run(f"training with {len(saves)} kills, within epochs and at their ends", saves)
        kills = killed.trace.kills
        found = first_difference(calm.trace, killed.trace)
        if not (found or killed.failure):
            if not kills:
                raise invalid_config(
                    f"no save was possible in {calm.trace.steps} steps, as gradients were accumulating: "
                    "raise --batches"
                )
            return True, (
                f"the script resumes exactly: all {calm.trace.steps} steps are the same "
                f"after {len(kills)} kills, which followed steps {', '.join(map(str, kills))}"
                + (_TRAINS_ON if calm.trains_on else "")
            )
        again = self._run_undisturbed("training undisturbed again, to see whether that is repeatable")
        if unsteady := first_difference(calm.trace, again.trace):
            fix = (
                "call torch.use_deterministic_algorithms(True)"
                if unsteady[1].is_rounding
                else "seed all that is random before making the model and the data, as with torch.manual_seed"
            )
            finding = f"two undisturbed runs differ in {unsteady[1]}"
            return False, f"the script is not deterministic: {finding}: {fix}"
        if killed.failure and not (found and found[1].what != MISSING):
            _show(killed.log)
            return False, f"{_INEXACT}: after {len(kills)} kills it failed: {killed.failure}"
        assert found
        start, difference = found
        cause = f"the kill that followed step {kills[start - 1]}" if 0 < start <= len(kills) else "a save"
        fix = remedy(str(difference))
        return False, f"{_INEXACT}: after {cause}, the first difference is {difference}: {fix}"

    def _run_undisturbed(self, doing: str) -> _Trial:
        trial = self._run(doing, [])
        if trial.report and trial.report.reason in PERMANENT and trial.failure:
            raise TrainingError(Reason(trial.report.reason), trial.failure)
        if trial.failure:
            _show(trial.log)
            raise TrainingError(Reason.EXCEPTION, f"the script fails even when undisturbed: {trial.failure}")
        if trial.trace.setup is None:
            raise TrainingError(
                Reason.EXCEPTION,
                "the script trains without steps(), so a restart goes on only from what it saves itself: "
                "put mnist_runtime.steps() around its loop",
            )
        if trial.trace.steps < 3 or not trial.trace.has_weights:
            raise invalid_config(
                f"the script's loop took {trial.trace.steps} steps, and verify needs at least 3 that change "
                "the weights of a model: train for longer, or raise --batches"
            )
        return trial

    def _run(self, doing: str, saves: list[int]) -> _Trial:
        print(doing, flush=True)
        self._copy.make()
        cwd = self._copy.path
        folder = Path(tempfile.mkdtemp(dir=self._scratch))
        steps = _EPOCHS * self._batches
        plan = {"batches": self._batches, "steps": steps, "saves": saves, "folder": str(folder)}
        words = [self._copy.redirected(word) for word in self._arguments]
        end = words.index("--") if "--" in words else len(words)
        settings = {"recovery.maxRestarts": len(saves), "recovery.inPlace": "true", "tracking": "null"}
        settings |= {"checkpoint.everySeconds": 0, "checkpoint.everySteps": 0}
        own = [f"--set={name}={value}" for name, value in settings.items()]
        own += [f"--output={cwd.parent / 'run'}", f"--report={folder / 'report'}"]
        env = os.environ | {TRIAL_VARIABLE: json.dumps(plan), "PYTHONDONTWRITEBYTECODE": "1", "PWD": str(cwd)}
        if paths := env.get("PYTHONPATH"):
            env["PYTHONPATH"] = os.pathsep.join(map(self._copy.redirected, paths.split(os.pathsep)))
        with (folder / "log").open("wb") as log:
            command = [sys.executable, "-P", "-m", "mnist_trainer", *words[:end], *own, *words[end:]]
            subprocess.run(command, cwd=cwd, env=env, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
        file = folder / "report"
        report = Report.model_validate_json(file.read_bytes()) if file.exists() else None
        text = (folder / "log").read_text(errors="replace")
        return _Trial(Trace.read(folder), report, text, (folder / TRAINS_ON_FILE).exists())


def _saves(calm: Trace) -> list[int]:
    """The steps to save at. Each save is followed by one more step, and a kill."""
    ends = [each for each in calm.epoch_ends if each < calm.steps]
    first, second, *_ = [*ends, calm.steps, calm.steps]
    wanted = {first // 2, first - 1, first, (first + second) // 2, second - 1}
    return sorted(each for each in wanted if 0 < each < calm.steps)


def _show(log: str) -> None:
    """Its end, without the advice to resume from a folder that is about to go."""
    lines = [line for line in log.splitlines() if not line.startswith("to resume, ")]
    print("\n".join(lines[-_SHOWN_LINES:]), file=sys.stderr)
