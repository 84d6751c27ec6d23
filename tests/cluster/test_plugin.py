"""submit, watch, logs, fetch and compare, against real runs."""

import json
import re

import pytest

from mnist_store import open_folder, read_history, read_model, read_result
from tests.cluster.kube import manifest, until
from tests.cluster.plugin import Plugin, press_ctrl_c
from tests.cluster.recipes import paced


@pytest.fixture
def plugin(namespace, tmp_path):
    return Plugin(namespace, tmp_path)


def test_piped_run_on_s3_is_varied_compared_and_fetched_after_its_deletion(plugin, namespace, s3, tmp_path):
    resource = manifest(None, paced(0, steps=5, workers=1, storage=s3)) | {
        "metadata": {"generateName": "piped-"}
    }
    first = json.loads(plugin("submit", "-f", "-", "--watch", "-ojson", given=json.dumps(resource)).stdout)
    name, status = first["metadata"]["name"], first["status"]
    plugin("submit", "longer", "--from", name, "--set", "recipe.maxSteps=7", "--set", "suspend=true")
    header, *rows = map(str.split, plugin("compare", name, "longer").stdout.splitlines())
    assert header[:5] == ["NAME", "maxSteps", "suspend", "PHASE", "ACCURACY"]
    assert rows[0][:5] == [name, "5", "false", "Succeeded", status["display"]["accuracy"]]
    assert rows[1][:5] == ["longer", "7", "true", "Suspended", "-"]

    plugin("fetch", name, "--to=alive")
    namespace.kubectl("delete", "mnist", name)
    assert "say where its files are with --claim or --s3" in plugin("fetch", name, code=1).stderr
    place = s3["s3"]
    where = ("--s3", place["url"], "--s3-endpoint", place["endpoint"], "--s3-region", place["region"])
    plugin("fetch", name, *where, "--s3-secret=keys")
    stored = open_folder(status["storage"]["url"])
    for folder in (open_folder(str(tmp_path / each)) for each in ("alive", name)):
        assert read_result(folder).to_json() == status["result"]
        assert (read_model(folder), read_history(folder)) == (read_model(stored), read_history(stored))
    until(lambda: not namespace.get("pods")["items"], "end of the readers")
    assert [each["metadata"]["name"] for each in namespace.get("mnist")["items"]] == ["longer"]


def test_logs_follow_all_workers_through_a_restart_and_watch_ends_with_the_cause(plugin, namespace):
    namespace.run(
        "broken", paced(0, model_args={"fault": "exception"}, recovery={"maxRestarts": 1, "inPlace": False})
    )
    followed = plugin("logs", "broken", "-f").stdout.splitlines()
    assert {line.partition("]")[0] for line in followed} == {
        f"[worker {worker}{attempt}" for worker in (0, 1) for attempt in ("", ", attempt 1")
    }
    assert "[worker 1, attempt 1] ValueError: the model is <b>broken</b>" in followed
    kept = plugin("logs", "broken").stdout.splitlines()
    again = [line for line in followed if ", attempt 1]" in line]
    assert sorted(line for line in kept if ", attempt 1]" in line) == sorted(again)

    ending = plugin("watch", "broken", code=1).stdout
    assert re.search(r"broken Failed \(Exception\): on node \S+, worker 1 ", ending)
    assert "holds no finished model: pass --all" in plugin("fetch", "broken", code=1).stderr
    assert list(plugin.folder.iterdir()) == []


def test_watch_says_why_a_run_is_stuck_and_ctrl_c_leaves_it_be(plugin, namespace):
    flags = ("--node-selector=pool=none", "--set=storage.none={}", "--watch")
    with plugin.started("submit", "stuck", *flags) as watch:
        assert "correct spec.nodeSelector" in next(line for line in watch.stdout if "(Unschedulable)" in line)
        assert press_ctrl_c(watch) == 130
        assert "its model will not be kept" in watch.stderr.read()
    assert namespace.get("mnist", "stuck")["status"]["phase"] == "Pending"
    assert "did you mean stuck?" in plugin("watch", "stuk", code=1).stderr
    assert "exists already" in plugin("submit", "stuck", code=1).stderr


def test_run_trains_and_is_fetched_as_a_user_that_the_image_does_not_know(plugin, namespace):
    """With ids as OpenShift assigns them, and with removals that went through `kubectl apply`."""
    delete, user = {"$patch": "delete"}, 1000710000
    ids = {"runAsUser": user, "runAsGroup": 0, "fsGroup": user, "fsGroupChangePolicy": delete}
    template = {"spec": {"securityContext": ids}}
    run = namespace.run("anyone", paced(0, steps=5, workers=1, engine="deepspeed", podTemplate=template))
    result = run.succeeds()["result"]
    assert "fsGroupChangePolicy" not in run.pods()[0]["spec"]["securityContext"]
    plugin("fetch", "anyone")
    assert json.loads((plugin.folder / "anyone/result.json").read_text()) == result
