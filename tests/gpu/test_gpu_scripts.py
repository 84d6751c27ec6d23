"""What users' own scripts do with GPUs, and the runtime must not disturb."""

from pathlib import Path

import pytest
import torch

from mnist_store import open_folder, read_history
from mnist_store.diagnosis import read_diagnosis
from tests.local.processes import script

SCRIPTS = Path(__file__).with_name("scripts")


def test_script_captures_a_cuda_graph_while_it_logs(trainers, gpu):
    [trainer] = trainers.pods(script(SCRIPTS / "captures.py", "cuda" if gpu else "cpu", gpusPerWorker=gpu))
    trainer.completes()
    rows = read_history(open_folder(str(trainers.pod_folder)))
    logged = {name: number for row in rows for name, number in row.metrics.items()}
    assert logged == {"before": 1, "pending": 1, "after": 5}
    assert ("log() drops 'captured'" in trainer.log) == bool(gpu)


def test_script_on_a_second_gpu_without_set_device_resumes_exactly(trainers, gpu):
    if gpu and torch.cuda.device_count() < 2:
        pytest.skip("it needs two GPUs")

    def train(root, *fatal_step):
        words = (SCRIPTS / "other_device.py", "cuda" if gpu else "cpu", *fatal_step)
        spec = script(*words, gpusPerWorker=2 * gpu, processesPerWorker=2, checkpoint={"everySteps": 5})
        result = trainers.pods(spec, root=root, restarts=1)[0].completes()
        work = trainers.folder / root / "team/run-1234/work"
        return result, [torch.load(work / f"weights-{rank}.pt") for rank in range(2)]

    (_, undisturbed), (result, resumed) = train("undisturbed"), train("killed", 23)
    assert 0 < result.resumed_from_step <= 23
    torch.testing.assert_close(resumed, undisturbed, rtol=0, atol=0)


def test_scripts_time_is_divided_by_events_and_its_loss_is_watched(trainers, gpu):
    words = (SCRIPTS / "waits_for_data.py", "cuda" if gpu else "cpu")
    [trainer] = trainers.pods(script(*words, gpusPerWorker=gpu))
    assert "the loss is nan at step 41" in trainer.ends("NonFiniteLoss", 1).message
    [rank] = read_diagnosis(open_folder(str(trainers.pod_folder))).ranks
    assert rank.data_seconds > 0.04 * rank.steps > 0
