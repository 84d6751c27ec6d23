"""Storage that fills up or goes away."""

import subprocess
from contextlib import suppress

import pytest

from mnist_store import newest_checkpoint
from tests.cluster.kube import kubectl, needs_native
from tests.cluster.recipes import paced


def checkpoint_health(status):
    return next(each for each in status["conditions"] if each["type"] == "CheckpointHealthy")


def saves_fail(status):
    return checkpoint_health(status)["reason"] == "SaveFailed"


@pytest.fixture
def small_volume(namespace, tmp_path):
    """The claim `small`, on a file system that can really fill up. Only the cluster sees the mount."""
    needs_native()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=8m,mode=777", "tmpfs", tmp_path], check=True)
    shape = {"storageClassName": "", "accessModes": ["ReadWriteMany"]}
    volume = shape | {"capacity": {"storage": "8Mi"}, "hostPath": {"path": str(tmp_path)}}
    namespace.create("PersistentVolume", namespace.name, spec=volume)
    claim = shape | {"volumeName": namespace.name, "resources": {"requests": {"storage": "8Mi"}}}
    namespace.create("PersistentVolumeClaim", "small", spec=claim)
    yield tmp_path
    kubectl("delete", "pv", namespace.name, "--wait=false")
    subprocess.run(["umount", "--lazy", tmp_path], check=True)


def test_full_volume_does_not_end_training_but_a_model_that_is_not_stored_is_no_success(
    namespace, small_volume
):
    run = namespace.run("full", paced(0.08, storage={"claimName": "small"}, recovery={"maxRestarts": 0}))
    run.has_checkpoint()
    with suppress(OSError), (small_volume / "ballast").open("ab", buffering=0) as ballast:
        # Until the trainer notices, since pruning may free a little more.
        while not saves_fail(run.status) and "completionTime" not in run.status:
            with suppress(OSError):
                ballast.write(bytes(2**23))
            with namespace.changed:
                namespace.changed.wait(0.02)
    failing = run.wait(saves_fail)
    assert failing["phase"] == "Running"
    assert "checkpoints are failing" in failing["message"]

    status = run.reaches(phase="Failed")
    assert (status["reason"], "result" in status) == ("StorageFailed", False)
    assert status["progress"]["step"] == status["progress"]["totalSteps"]
    assert newest_checkpoint(run.folder).step == status["checkpoint"]["step"]
    assert not (run.path / "result.json").exists()


def test_s3_outage_shows_in_status_and_passes(namespace, s3, s3_server):
    run = namespace.run("outage", paced(steps=5000, storage=s3))
    run.has_checkpoint()
    s3_server.stop()
    failing = run.wait(saves_fail)
    run.passes_step(failing["progress"]["step"] + 1)
    s3_server.start()
    assert newest_checkpoint(run.folder).step >= failing["checkpoint"]["step"]
    mended = run.wait(lambda status: not saves_fail(status))
    assert mended["checkpoint"]["step"] > failing["checkpoint"]["step"]
    assert (mended["phase"], mended["attempt"], "failing" in mended["message"]) == ("Running", 0, False)
