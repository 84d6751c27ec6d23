"""mnist-train why, and what a report says of the same."""

import json
import subprocess
import sys
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest

import mnist_store as storage
from mnist_api.diagnosis import Diagnosis
from mnist_api.findings import Finding, RankTime
from mnist_api.ownership import is_report
from mnist_api.result import Result
from mnist_api.resume import Resume
from mnist_store.diagnosis import write_diagnosis
from mnist_trainer.results import charts
from mnist_trainer.results.commands import run_command
from mnist_trainer.results.why import run_why
from tests.unit.results.test_commands import Page

RELEASED = Path(__file__).parents[2] / "local/released/a4f7adc/runs"
MARKUP = "<script>alert(1)</script>"
STRAGGLER = Finding(kind="Straggler", rank=0, share=0.25, message=MARKUP, remedy="move it")
RESULT = Result(format_version=2, device="cpu", world_size=2, steps=100, resumed_from_step=0, train_seconds=4)


def times(ranks):
    idle = {"evaluating_seconds": 0, "saving_seconds": 0, "other_seconds": 0}
    busy = {"data_seconds": 2, "compute_seconds": 4, "peers_seconds": 2}
    return [RankTime(rank=rank, node=f"gpu-{rank // 8}", steps=100, **idle, **busy) for rank in range(ranks)]


def start(run, *, age=0, result=None, rows=(), logs=None, **diagnosis):
    """One start of the run, which leaves a diagnosis if there is something to say."""
    store = storage.RunStore.begin(folder := storage.open_folder(str(run)), None)
    store.append_history(rows)
    if diagnosis:
        time = datetime.now(UTC) - timedelta(seconds=age)
        write_diagnosis(folder, store.start, Diagnosis(time=time, **diagnosis))
    for worker, text in (logs or {}).items():
        shipper = storage.LogShipper(folder, None, worker)
        shipper.write(text)
        shipper.close(60)
    if result:
        store.publish(None, result)
    store.close()


@pytest.fixture
def why(capsys):
    def call(run, *flags, code=0):
        assert run_why([str(run), *flags]) == code
        printed = capsys.readouterr()
        return printed.err if code else json.loads(printed.out) if flags else printed.out

    return call


@pytest.mark.parametrize(
    ("last", "phase", "healthy"),
    [
        ({"ranks": times(2)}, "Running", True),
        ({"ranks": times(2), "age": 600}, "Unfinished", False),
        ({"reason": "Interrupted"}, "Stopped", False),
        ({"reason": "NonFiniteLoss"}, "Failed", False),
        ({"reason": "Completed", "result": RESULT}, "Succeeded", True),
        ({"reason": "AccuracyTooLow", "result": RESULT}, "Failed", False),
        ({}, "Unfinished", False),
    ],
)
def test_state_is_that_of_the_last_start_and_the_times_of_the_last_that_stepped(
    why, tmp_path, last, phase, healthy
):
    start(tmp_path, reason="Killed", message="it was killed", ranks=times(2))
    start(tmp_path, **last)
    found = why(tmp_path, "--json")
    assert (found["phase"], found["healthy"], len(found["rankTimes"])) == (phase, healthy, 2)
    assert found["restartsByCause"] == {"Killed": 1}


@pytest.mark.parametrize(("logs", "end"), [((0, 1), "log of worker 1:\n  of 1"), ((0,), "log:\n  of 0")])
def test_failed_run_shows_the_newest_stored_log_of_the_worker_that_failed(why, tmp_path, logs, end):
    start(tmp_path, logs=dict.fromkeys(logs, "an earlier start\n"))
    message = "worker 0 stopped because worker 1 did: worker 1 (rank 1) was killed"
    start(tmp_path, reason="PeerLost", message=message, logs={each: f"\x1b[2Jof {each}\n" for each in logs})
    text = why(tmp_path)
    assert text.startswith(f"{tmp_path.name} Failed (PeerLost): {message}\n")
    assert text.endswith(f"From the {end}\n")


def test_folders_that_say_little(why, tmp_path):
    assert "holds no run" in why(tmp_path, code=2)
    assert "is no folder" in why(tmp_path / "absent", code=2)
    assert why(RELEASED / "ddp").splitlines()[2] == "Not measured: there are no times of its steps."
    start(tmp_path, result=RESULT.replace(findings=[STRAGGLER]), ranks=times(2))
    next(tmp_path.glob("history/*.diagnosis.json")).write_text("{")
    found = why(tmp_path, "--json")
    assert found["findings"] == [STRAGGLER.to_json()]
    assert "is damaged" in found["notes"][0]


def test_command_needs_none_of_the_trainers_packages(tmp_path):
    start(tmp_path, findings=[STRAGGLER], ranks=times(12))
    absent = "sys.modules.update(dict.fromkeys(['torch', 'numpy', 'PIL', 'jinja2']))"
    program = f"import sys; {absent}; from mnist_trainer.__main__ import main; main()"
    lines = subprocess.check_output([sys.executable, "-c", program, "why", tmp_path], text=True).splitlines()
    assert lines[2] == f"Straggler (costs 25% of the time): {MARKUP}"
    assert " ".join(lines[-1].split()) == "11 gpu-1 100 80.0 25% (20.0) 50% (40.0) 25% (20.0)"


@pytest.mark.parametrize("ranks", [1, 16, 17, 256])
def test_scripts_report_has_its_curves_findings_and_every_rank(tmp_path, ranks):
    rows = [
        storage.HistoryRow(step=step, time=0, loss=-step, accuracy=40 * step, metrics={MARKUP: 1e308**step})
        for step in (0, 1)
    ]
    resume = Resume(verdict="Rounding", step=50, message="another size")
    result = RESULT.replace(findings=[STRAGGLER], resume=resume, metrics={MARKUP: 3.5}, accuracy=40)
    start(tmp_path, rows=rows, result=result, ranks=times(ranks))
    assert run_command(["report", str(tmp_path)]) == 0
    page = Page(file := tmp_path / "report.html")
    text = " ".join("".join(page.texts).split())
    assert is_report(file.read_bytes())
    assert (len(page.all("polyline")), page.all("script")) == (3, [])
    assert f"Straggler costs 25% of the time {MARKUP} Remedy: move it" in text
    assert "Resumed from step 50: Rounding (another size)" in text
    assert not {"Confusion", "Images", "4000.00%"} & set(text.split())
    boxes = page.all("rect")
    assert len(boxes) == 3 * ranks
    data, compute, peers = (float(box["width"]) * float(box["height"]) for box in boxes[-3:])
    assert (compute / data, peers / data) == pytest.approx((2, 1))
    assert max(float(box["x"]) + float(box["width"]) for box in boxes) <= 1000


def test_scripts_run_has_no_images_or_model(tmp_path, capsys):
    start(tmp_path, result=RESULT.replace(steps=0))
    assert run_command(["report", str(tmp_path)]) == 0
    assert "was not measured" in (tmp_path / "report.html").read_text()
    assert (
        run_command(["report", str(tmp_path), "--split=test"])
        == run_command(["evaluate", str(tmp_path)])
        == 2
    )
    assert capsys.readouterr().err.count("is a script's run") == 2


@pytest.mark.parametrize("values", [[-3, -1], [-2, 5], [0, 0], [1e-9, 2e-9], [7]])
def test_curve_stays_within_its_axes(values):
    [line] = charts.make_chart("Reward", {"training": list(enumerate(values))}, steps=1).lines
    assert all(charts.TOP <= y <= charts.BOTTOM for _, y in line.points)
