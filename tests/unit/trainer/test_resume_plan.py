"""What rank 0 makes of the folder that it finds."""

import math
import pickle
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from mnist_api.failure import TrainingError
from mnist_api.manifest import read_manifest
from mnist_store import Checkpoint, RunStore, open_folder
from mnist_supervisor.folder.opening import Opening
from mnist_supervisor.folder.publisher import Publisher
from mnist_supervisor.folder.snapshots import Snapshots
from mnist_supervisor.programs.forked import forked_program
from mnist_supervisor.requests import RankRequests
from mnist_trainer.engines.engine import TrainingState
from mnist_trainer.models.networks import Fast
from mnist_trainer.models.weights import to_bytes
from mnist_trainer.recipe.defaults import model_defaults
from mnist_trainer.training.checkpoints import STATE_FORMAT, DivergedError, decode_state, require_finite
from mnist_trainer.training.resume import plan_start
from tests.own_data import data_set
from tests.unit.trainer.configs import pod_config

DATA = replace(data_set(*[np.zeros((2, 28, 28), np.uint8), np.arange(2)] * 2), fingerprint="ours")
SETTINGS = model_defaults("fast").to_json()


def save(folder, step, **changes):
    store = RunStore.begin(open_folder(str(folder)), 0)
    store.save(
        Checkpoint(step, {"stateFormat": STATE_FORMAT, "settings": SETTINGS, "data": "ours"} | changes, b"")
    )
    store.close()


def opened(config):
    """Rank 0 asks the parts of a real supervisor, which has no ranks and no peers."""
    publisher = Publisher(config, Snapshots(config, None))
    opening = Opening(config, forked_program(config, None).folder_format, publisher)
    setup = SimpleNamespace(
        config=config,
        ranks=None,
        folder=None,
        opening=opening,
        accept_run=opening.accept,
        scratch=SimpleNamespace(staging_folder=lambda _: Path(staged)),
    )
    requests = RankRequests(setup, None, None)
    try:
        with tempfile.TemporaryDirectory() as staged:
            return plan_start(config, DATA, lambda _, **fields: requests._on_open(None, fields))
    finally:
        while not publisher.idle:
            time.sleep(0.01)
        publisher.close(60)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"data": "theirs"}, "other data"),
        ({"stateFormat": STATE_FORMAT + 1}, "newer"),
        ({"settings": SETTINGS | {"augmentation": "shift"}}, "newer"),
        ({"settings": SETTINGS | {"seed": 5}}, "seed was 5, not 1"),
    ],
)
def test_foreign_checkpoint_is_refused_and_left_untouched(tmp_path, changes, words):
    save(tmp_path, 3, **changes)
    before = sorted(tmp_path.rglob("*"))
    with pytest.raises(TrainingError, match=words) as refusal:
        opened(pod_config(folder=tmp_path, recipe={"seed": 1}))
    assert (refusal.value.reason, sorted(tmp_path.rglob("*"))) == ("CheckpointRefused", before)


def test_resume_from_is_used_only_until_the_run_has_its_own_checkpoint(tmp_path):
    save(tmp_path / "earlier", 9)
    config = pod_config(folder=tmp_path / "own", resumeFrom=str(tmp_path / "earlier"))
    assert opened(config).checkpoint.step == 9
    save(tmp_path / "own", 4)
    assert (opened(config).checkpoint.step, opened(config).borrowed_from) == (4, None)


def test_stored_manifest_reads_back_as_the_same_recipe(tmp_path):
    data = {"path": "set.csv", "labelColumn": "y", "classNames": ["no", "yes", "08"]}
    opened(pod_config(folder=tmp_path, recipe={"data": data, "optimizer": {"learningRate": 1e-5}}))
    recipe = read_manifest(tmp_path / "manifest.yaml").spec.recipe
    assert (recipe.data.to_json(), recipe.optimizer.learning_rate) == (data, 1e-5)


def test_missing_source_is_never_a_silent_start_from_zero(tmp_path):
    nowhere = str(tmp_path / "typo")
    for fields in ({"resumeFrom": nowhere}, {"recipe": {"initFrom": nowhere}}):
        with pytest.raises(TrainingError, match="typo holds no"):
            opened(pod_config(folder=tmp_path / "own", **fields))


def test_checkpoint_runs_no_pickled_code(tmp_path):
    class Toucher:
        def __reduce__(self):
            return Path.touch, (tmp_path / "touched",)

    for payload in (to_bytes({"weights": Toucher()}), pickle.dumps(Toucher(), protocol=2)):
        with pytest.raises(TrainingError, match="other than this trainer's tensors"):
            decode_state(payload)
    assert not (tmp_path / "touched").exists()


def test_only_finite_state_may_be_saved():
    def state(weight=1.0, moment=1.0, buffer=1.0):
        weights = {"weight": torch.tensor(weight), "mask": torch.tensor(buffer)}
        return TrainingState(
            weights=weights, optimizer={"weight": {"m": torch.tensor(moment)}}, loss_scale=None
        )

    require_finite(state(buffer=-math.inf), 5)
    for broken in (state(weight=math.inf), state(moment=math.nan), state(buffer=math.nan)):
        with pytest.raises(DivergedError, match="5, 'the weights are not finite'"):
            require_finite(broken, 5)


@pytest.mark.parametrize(("overwrite", "words"), [(False, "no run has left"), (True, "would delete")])
def test_users_model_is_not_lost_to_a_run_in_its_folder(tmp_path, overwrite, words):
    (tmp_path / "model.pt").write_bytes(mine := to_bytes(Fast().state_dict()))
    config = replace(
        pod_config(folder=tmp_path, recipe={"initFrom": str(tmp_path)}), mode="local", overwrite=overwrite
    )
    with pytest.raises(TrainingError, match=words):
        opened(config)
    assert (tmp_path / "model.pt").read_bytes() == mine
