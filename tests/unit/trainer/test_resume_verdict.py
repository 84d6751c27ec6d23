"""From the ranks' notes to the verdict on a resume."""

import json

import pytest

from mnist_api.resume import Resume
from mnist_supervisor.folder.resume_check import ResumeCheck

SETUP = {"shape": "2 ranks", "machine": "one", "rounding": 0}
NOTE = {
    "batch": "a",
    "batch_sums": [1.0],
    "logged": {"loss": 0.5},
    "weights": {"net": [1.0, 2.0]},
    "moved": {"net": 0.1},
    "updated": True,
}


def take_steps(check, *, setup=SETUP, steps=(11, 12), changes=None):
    """Two ranks go on from step 10. `changes` are those of rank 1 in step 12."""
    for rank in (0, 1):
        check.add(rank, {"since": 10, "step": 10, "snapshot": False, "note": {"setup": setup}})
    for step in steps:
        for rank in (0, 1):
            note = NOTE | (changes or {} if (step, rank) == (12, 1) else {})
            check.add(rank, {"since": 10, "step": step, "note": note})
    return check


def resume(stored, earlier=None, **again):
    check = ResumeCheck(None)
    check.expect(10, stored, earlier)
    take_steps(check, **again).finish(completed=True)
    return check.verdict


@pytest.fixture
def stored():
    return take_steps(ResumeCheck(None)).notes_after(10)


@pytest.mark.parametrize(
    ("setup", "changes", "verdict", "message"),
    [
        ({}, {}, "Exact", ""),
        ({}, {"batch": "b", "logged": {"loss": 9}}, "Differs", "the batch of step 12 on rank 1"),
        ({}, {"logged": {"loss": 0.5000001}}, "Differs", "the loss of step 12 on rank 1"),
        ({}, {"weights": {"net": [1.0, 2.001]}}, "Differs", "the weights of net after step 12 on rank 1"),
        ({"rounding": 0.05}, {}, "Exact", ""),
        ({"rounding": 0.05}, {"weights": {"net": [1.0, 2.001]}}, "Rounding", "the weights of net after"),
        ({"machine": "other"}, {"weights": {"net": [1.0, 2.001]}}, "Rounding", "the weights of net after"),
        ({"machine": "other"}, {"weights": {"net": [1.0, 2.1]}}, "Differs", "the weights of net after"),
        ({"machine": "other"}, {"batch": "b"}, "Differs", "the batch of"),
        ({"shape": "3 ranks"}, {"batch": "b"}, "Rounding", "it went on with 3 ranks in place of 2 ranks"),
    ],
)
def test_verdict_names_what_differed_first(stored, setup, changes, verdict, message):
    found = resume(stored, setup=SETUP | setup, changes=changes)
    assert (found.verdict, found.step, found.message.startswith(message)) == (verdict, 10, True), found


@pytest.mark.parametrize("notes", [None, b"{", b'{"formatVersion": 1, "notes": {}}'])
def test_resume_without_readable_notes_is_unchecked(notes):
    assert resume(notes).verdict == "Unchecked"


@pytest.mark.parametrize("version", [1, 3])
def test_notes_of_another_version_are_not_compared(stored, version):
    other = json.dumps(json.loads(stored) | {"formatVersion": version}).encode()
    assert (resume(stored).verdict, resume(other).verdict) == ("Exact", "Unchecked")


def test_run_that_never_resumed_has_no_verdict():
    check = take_steps(ResumeCheck(None))
    check.finish(completed=True)
    assert check.verdict is None


def test_exact_resume_does_not_hide_an_earlier_one_that_differed(stored):
    earlier = Resume(verdict="Differs", step=3, message="the batch of step 4 on rank 0")
    assert resume(stored, earlier) == earlier
