"""Scripts drawn from parts end with the same bits after faults as undisturbed, and no resume `Differs`.

The campaign forks its supervisors and ranks from a process that has imported torch (see `forked`), since
imports would be most of its time. `--real`, and the quick draw in CI, use the real command with no such
trick.
"""

import os
import shutil
import traceback
from collections import Counter, defaultdict
from functools import partial

from tests.soak.forked import Fork, preload, start_forked
from tests.soak.parts import draw_faults, draw_parts
from tests.soak.project import Project, start_command
from tests.soak.script_source import source_of

_FAILED = "failed"


def try_script(seed, folder, start=start_command, device="cpu"):
    """Returns the verdict of the run's resumes."""
    parts = draw_parts(seed)
    every, faults = draw_faults(seed, parts)
    project = Project(folder, source_of(parts, device), start)
    workers, saving = ("--workers", parts.ranks), ("--set", f"checkpoint.everySteps={every}")
    try:
        calm = project.train("calm", *workers)
        result = project.train("disturbed", *workers, *saving, faults=faults)
        for rank in range(parts.ranks):
            ours, theirs = (_outcome(folder / name, rank) for name in ("disturbed", "calm"))
            differing = [name for name in theirs if ours[name] != theirs[name]]
            assert not differing, f"rank {rank} differs in {differing}, with {result.get('resume')}"
        assert result["resumedFromStep"] > 0, "it began again from step 0"
        assert result["steps"] == calm["steps"], f"{result['steps']} steps, not {calm['steps']}"
        resume = result.get("resume")
        assert resume, "result.json has no verdict"
        assert resume["verdict"] in ("Exact", "Unchecked"), f"the outcome is the same, but it says {resume}"
    except AssertionError as error:
        raise AssertionError(
            f"seed {seed}: {error}\n  script: {project.script}\n  {vars(parts)}\n"
            f"  checkpoint.everySteps={every}, {faults}\n"
            f"  again: python -m tests.soak scripts 1 --seed {seed} --real"
        ) from None
    return resume["verdict"]


def _outcome(run, rank):
    import torch  # not before `preload` has set its number of threads

    saved = torch.load(run / f"work/outcome-{rank}.pt")
    scores = {name: repr(saved.pop(name)) for name in ("best", "history")}
    return scores | {
        f"{group}.{name}": (tensor.dtype, tensor.shape, tensor.numpy().tobytes())
        for group, tensors in saved.items()
        for name, tensor in tensors.items()
    }


def soak(folder, count, *, seed=0, jobs=4, real=False):
    preload()
    seeds, running = range(seed, seed + count), 0
    for each in seeds:
        if running == jobs:
            os.wait()
            running -= 1
        Fork(partial(_job, each, folder, start_command if real else start_forked))
        running += 1
    for _ in range(running):
        os.wait()

    files = {each: folder / f"{each}.verdict" for each in seeds}
    verdicts = {each: file.read_text() if file.exists() else _FAILED for each, file in files.items()}
    summary, failed = _summary(verdicts), [each for each in seeds if verdicts[each] == _FAILED]
    assert not failed, f"\n{summary}\nthese seeds failed: {failed}"
    assert count < 10 or "Exact" in verdicts.values(), f"\n{summary}\nno resume was checked"
    return summary


def _job(seed, folder, start):
    try:
        verdict = try_script(seed, folder / str(seed), start)
    except AssertionError as error:
        print(f"{error}\n", flush=True)
    except Exception:
        print(f"seed {seed}, in {folder / str(seed)}: {traceback.format_exc()}", flush=True)
    else:
        (folder / f"{seed}.verdict").write_text(verdict)
        shutil.rmtree(folder / str(seed))


def _summary(verdicts):
    """How often each part was drawn, and how often a script with it failed."""
    drawn, failed = defaultdict(Counter), Counter()
    for seed, verdict in verdicts.items():
        parts = draw_parts(seed)
        faults = " then ".join(fault.kind for fault in draw_faults(seed, parts)[1])
        for name, value in (vars(parts) | {"faults": faults, "verdict": verdict}).items():
            if value is not None:
                drawn[name][value] += 1
                failed[name, value] += verdict == _FAILED and name != "verdict"

    def show(name, value):
        failures = failed[name, value]
        return f"{value}: {drawn[name][value]}" + f" ({failures} failed)" * bool(failures)

    names = sorted(drawn, key=lambda name: name == "verdict")
    lines = (f"{name:15}" + ", ".join(show(name, each) for each in sorted(drawn[name])) for name in names)
    return "\n".join([f"{len(verdicts)} scripts", *lines])
