"""What --overwrite and `delete` take for a run's files, and what for the user's."""

import json
import shutil
from datetime import UTC, datetime
from pathlib import Path

import pytest

from mnist_api.diagnosis import Diagnosis
from mnist_api.failure import TrainingError
from mnist_api.names import RECORD_FILE, WORK_MARKER
from mnist_store import LogShipper, RunStore, clear_folder, open_folder
from mnist_store.commands import contents, remove
from mnist_store.diagnosis import write_diagnosis
from mnist_store.own_files import foreign_file
from tests.unit.storage.samples import result, row, save

FOLDER = "team/demo-0a1b2c3d-0000-4000-8000-000000000001"
RELEASED = Path(__file__).parents[2] / "local/released"


def write(run, *names):
    for name in names:
        (run / name).parent.mkdir(parents=True, exist_ok=True)
        (run / name).write_text("mine")
    return set(names)


def files(run):
    found = (each for each in run.rglob("*") if each.is_symlink() or each.is_file())
    return {each.relative_to(run).as_posix() for each in found} - {".lock"}


def train(run, *, script=False, finish=True):
    folder = open_folder(str(run))
    store, shipper = RunStore.begin(folder, None), LogShipper(folder, None, 0)
    store.write_manifest("spec:\n  script: {}" if script else "spec: {}")
    store.append_history([row(1)])
    write_diagnosis(folder, store.start, Diagnosis(time=datetime.now(UTC)))
    save(store, 1)
    store.write_notes(1, b"{}")
    if script:
        write(run, WORK_MARKER, f"work/{store.start.name}/weights", f".work-undo-1/{store.start.name}/old")
        write(run, f".work/{store.start.name}/piece-0a")
        (run / f"work/{store.start.name}.empty").mkdir()
        (run / f"work/{store.start.name}.link").symlink_to(store.start.name)
    if finish:
        store.publish(None if script else b"model", result(), {} if script else {"model.json": b"{}"})
    shipper.write("line\n")
    assert shipper.close(60)
    assert store.close()
    return folder


@pytest.mark.parametrize("finish", [True, False])
@pytest.mark.parametrize("script", [True, False])
def test_run_goes_whole_and_the_users_namesakes_stay(tmp_path, script, finish):
    folder = train(tmp_path, script=script, finish=finish)
    mine = write(tmp_path, "report.html", "scores.json", "requirements.lock", "logs/worker-0/notes.log")
    mine |= write(tmp_path, ".work/notes")
    mine |= write(tmp_path, *(["model.pt"] if script or not finish else []))
    mine |= write(tmp_path, *([] if script and not finish else ["work/notes"]))
    clear_folder(folder)
    assert files(tmp_path) == mine


def test_folder_that_no_run_has_used_is_left_as_it_is(tmp_path):
    mine = write(tmp_path, "manifest.yaml", "model.pt", "model.json", "result.json", "work/a", "history/b")
    mine |= write(tmp_path, ".work/cache/a")
    (tmp_path / "logs").mkdir()
    clear_folder(open_folder(str(tmp_path)))
    assert (files(tmp_path), (tmp_path / "logs").is_dir()) == (mine, True)


@pytest.mark.parametrize("name", ["model.pt", "manifest.yaml"])
def test_file_that_was_replaced_after_the_run_is_the_users(tmp_path, name):
    folder = train(tmp_path)
    assert foreign_file(folder, ["model.pt", "manifest.yaml"]) is None
    write(tmp_path, name)
    assert foreign_file(folder, ["model.pt", "manifest.yaml"]) == name
    clear_folder(folder)
    assert files(tmp_path) == {name}


def test_start_that_was_killed_before_its_result_leaves_nothing_foreign(tmp_path):
    train(tmp_path, script=True)
    (tmp_path / "result.json").unlink()
    clear_folder(train(tmp_path, script=True, finish=False))
    assert [each.name for each in tmp_path.iterdir() if each.name != ".lock"] == []


@pytest.mark.parametrize(
    ("run", "namesake"),
    [("507d60c", "work/notes"), ("a4f7adc/runs/recipe", "report.html"), ("a4f7adc/runs/ddp", "model.pt")],
)
def test_run_of_an_earlier_release_is_known_without_a_record(tmp_path, run, namesake):
    shutil.copytree(RELEASED / run, tmp_path, dirs_exist_ok=True)
    write(tmp_path, namesake)
    clear_folder(open_folder(str(tmp_path)))
    assert files(tmp_path) == {namesake}


@pytest.mark.parametrize(("text", "words"), [("[", "is damaged"), ('{"formatVersion": 2}', "newer format")])
def test_nothing_is_deleted_by_a_record_that_cannot_be_read(tmp_path, text, words):
    folder = train(tmp_path)
    assert json.loads((tmp_path / RECORD_FILE).read_text())["formatVersion"] == 1
    (tmp_path / RECORD_FILE).write_text(text)
    before = files(tmp_path)
    with pytest.raises(TrainingError, match=words):
        clear_folder(folder)
    assert files(tmp_path) == before


def test_users_file_keeps_a_runs_folder_and_its_claim(tmp_path):
    train(run := tmp_path / FOLDER, script=True)
    (run / ".lock").unlink(missing_ok=True)
    assert contents(str(tmp_path))["others"] == 0
    write(run, "model.onnx")
    assert contents(str(tmp_path))["others"] == 1
    assert remove(str(tmp_path), FOLDER) == [f"{FOLDER}/model.onnx"]
    (run / "model.onnx").unlink()
    train(run, script=True)
    assert (remove(str(tmp_path), FOLDER), run.exists()) == (None, False)
