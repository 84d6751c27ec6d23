"""What `prune` lists. Of uploads, from what a real storage says of itself."""

from datetime import UTC, datetime, timedelta

import pytest

from mnist_api.names import UID_LABEL
from mnist_client.delete import unused
from mnist_client.kube.kubectl import Kubectl
from mnist_client.storage_pod.access import StorageAccess
from mnist_store.commands import contents
from tests.unit.cli.samples import run

USED, UNUSED = (f"datasets/{digit * 32}" for digit in "ab")
FOLDER = "team/theirs-0a1b2c3d-0000-4000-8000-000000000001"


@pytest.mark.parametrize(
    ("storage", "listed"), [({"s3": {"url": "s3://runs"}}, [UNUSED]), ({"claimName": "runs"}, [USED, UNUSED])]
)
def test_upload_stays_in_a_bucket_while_a_run_of_any_cluster_names_it(
    cluster, tmp_path, monkeypatch, storage, listed
):
    for name in (f"{USED}/a", f"{UNUSED}/b", f"{FOLDER}/manifest.yaml"):
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_text(f"spec: {{recipe: {{data: {{path: {USED}}}}}}}")
    monkeypatch.setattr(unused, "ask_storage", lambda *_: contents(str(tmp_path)))
    cluster.answers = {"get": {"items": []}, "create configmap": "team"}
    found = unused._uploads(Kubectl({"namespace": "team"}), StorageAccess(storage=storage, defaults={}), [])
    assert [each.name for each in found] == listed


def test_claims_are_listed_with_size_and_age_and_that_of_a_finished_run_is_kept(plugin, cluster, monkeypatch):
    def claim(name, size, days):
        created = (datetime.now(UTC) - timedelta(days=days, hours=1)).isoformat()
        metadata = {"name": name, "labels": {UID_LABEL: name}, "creationTimestamp": created}
        return {"metadata": metadata, "spec": {"resources": {"requests": {"storage": size}}}}

    ended = run("done", phase="Succeeded", storage={"folder": "f", "claimName": "kept"})
    cluster.answers = {
        "get": {"items": []},
        "get persistentvolumeclaims": {"items": [claim("left", "30Gi", 12), claim("kept", "10Gi", 3)]},
        "get mnist": {"items": [ended]},
    }
    monkeypatch.setattr(unused, "_shared_storages", lambda *_: [])
    printed = plugin("prune", "--dry-run")
    assert [line.split()[:4] for line in printed.out.splitlines()[1:]] == [["claim", "left", "30Gi", "12d"]]
    assert printed.err.splitlines()[-1].split() == ["kept", "10Gi", "3d", "done"]
