"""A resume checks itself, and `mnist-train verify` gives the same answer before a long run."""

import re

import pytest

from tests.local.processes import files_in
from tests.soak.forked import start_forked
from tests.soak.hidden import IN_THE_BATCH, KINDS, check_verify_fails, clean_project, hiding_project
from tests.soak.project import Fault

pytestmark = pytest.mark.patient

# In the second epoch. No snapshots, so three whole steps lie between the checkpoint and the kill.
SAVING = ("--set", "checkpoint.everySteps=10", "--set", "checkpoint.everySeconds=0")
KILL, STOP = Fault("kill", rank=0, nth=14), Fault("stop", rank=0, nth=12)


@pytest.mark.parametrize("kind", KINDS)
def test_hidden_state_is_reported_and_the_run_goes_on(preloaded, tmp_path, kind):
    project = hiding_project(tmp_path, kind, start_forked)
    result = preloaded(project.train, "run", *SAVING, faults=[KILL])

    resume = result["resume"]
    assert (resume["verdict"], resume["step"], result["steps"]) == ("Differs", 10, 24), resume
    assert re.search(r"step 1[01]\b", resume["message"])
    assert "rank 0" in resume["message"]
    assert ("the batch of step" in resume["message"]) == (kind in IN_THE_BATCH), resume
    assert "differs" in project.log("run")


@pytest.mark.parametrize("fault", [KILL, STOP], ids=lambda fault: fault.kind)
def test_clean_script_resumes_exactly(tmp_path, fault):
    project = clean_project(tmp_path)
    result = project.train("run", *SAVING, faults=[fault])

    assert result["resume"]["verdict"] == "Exact", result["resume"]
    assert 0 < result["resume"]["step"] == result["resumedFromStep"] < result["steps"]
    assert "differs" not in project.log("run")


@pytest.mark.parametrize("kind", ["closure", *IN_THE_BATCH])  # `make soak` tries all
def test_verify_finds_hidden_state(tmp_path, kind):
    check_verify_fails(tmp_path, kind)


def test_verify_passes_a_clean_script_and_leaves_its_folder_alone(tmp_path):
    project = clean_project(tmp_path)
    folder = project.script.parent
    with project.script.open("a") as script:
        script.write('torch.save(model.state_dict(), "last.pt")\n')
    (folder / "last.pt").write_bytes(b"from an earlier run")
    before = files_in(folder), set(folder.rglob("*"))

    code, output = project.verify()
    assert (code, "resumes exactly" in output) == (0, True), output
    assert (files_in(folder), set(folder.rglob("*"))) == before


def test_verify_ends_a_script_that_trains_on_after_its_loop(tmp_path):
    project = clean_project(tmp_path)
    with project.script.open("a") as script:
        script.write("while True:\n    optimizer.step()\n")

    code, output = project.verify()
    assert (code, "resumes exactly" in output, "trains on outside steps()" in output) == (0, True, True), (
        output
    )


def test_verify_tells_an_unseeded_script_from_a_wrong_resume(tmp_path):
    code, output = clean_project(tmp_path, seeded=False).verify()
    assert (code, "is not deterministic" in output) == (1, True), output
    assert "does not resume exactly" not in output
