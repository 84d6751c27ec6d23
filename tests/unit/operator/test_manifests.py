import json
import re

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from mnist_api.worker import Assignment
from mnist_operator.manifests import children
from mnist_operator.manifests.pod import pod_template
from mnist_operator.observed import DEFAULTS_ANNOTATION
from mnist_operator.settings import Defaults, NetworkPolicySettings
from tests.unit.operator.builders import S3, decide, training

POOL = Defaults.model_validate(
    {
        "image": "trainer:1",
        "gpu": {
            "resourceName": "nvidia.com/mig-1g.10gb",
            "nodeSelector": {"pool": "gpu"},
            "tolerations": [{"key": "pool", "operator": "Exists"}],
            "runtimeClassName": "nvidia",
        },
    }
)


def pod_spec(spec, **more):
    return pod_template(training(spec, **more), 0, one_node=False)["spec"]


def variables(pod):
    return {each["name"]: each.get("value") for each in pod["containers"][0]["env"]}


@given(
    st.from_regex(
        r"[a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?(\.[a-z0-9]([-a-z0-9]{0,60}[a-z0-9])?){0,3}", fullmatch=True
    )
)
@example("1st.run")
@example("a" * 253)
@example("a" * 39 + "-." + "b" * 30)
def test_any_legal_name_gives_legal_children(name):
    run = training(name=name)
    assert re.fullmatch(r"[a-z]([-a-z0-9]{0,61}[a-z0-9])?", f"{run.job_name(99_999)}-1023")
    assert re.fullmatch(r"[a-z0-9]([-a-z0-9.]{0,61}[a-z0-9])?", run.labels["training.mnist.dev/name"])
    assert len(run.folder.partition("/")[2]) <= 255


def test_run_applied_again_shares_no_name_with_its_namesake():
    first, second = training(), training(uid="another")
    assert first.stem != second.stem
    assert first.folder != second.folder


def test_gpu_run_gets_limits_tolerations_and_one_process_for_each_gpu():
    pod = pod_spec({"workers": 3, "gpusPerWorker": 4, "resources": {"limits": {"cpu": 0.5}}})
    assert pod["containers"][0]["resources"]["limits"] == {"cpu": 0.5, "nvidia.com/gpu": 4}
    assert pod["tolerations"] == [{"key": "nvidia.com/gpu", "operator": "Exists", "effect": "NoSchedule"}]
    assert (variables(pod)["WORLD_SIZE"], variables(pod)["PET_NPROC_PER_NODE"]) == ("12", "4")


def test_pool_defaults_reach_gpu_runs_only_and_can_be_overridden():
    pod = pod_spec({"gpusPerWorker": 1}, defaults=POOL)
    assert (pod["nodeSelector"], pod["runtimeClassName"]) == ({"pool": "gpu"}, "nvidia")
    assert [each["key"] for each in pod["tolerations"]] == ["pool", "nvidia.com/mig-1g.10gb"]
    assert not {"nodeSelector", "runtimeClassName", "tolerations"} & set(pod_spec({}, defaults=POOL))

    own = {"gpusPerWorker": 1, "gpuResourceName": "a.io/b", "nodeSelector": {}, "tolerations": []}
    pod = pod_spec(own | {"podTemplate": {"spec": {"runtimeClassName": None}}}, defaults=POOL)
    assert not {"nodeSelector", "runtimeClassName"} & set(pod)
    assert [each["key"] for each in pod["tolerations"]] == ["a.io/b"]


def test_pod_template_merges_lists_by_name():
    trainer = {
        "name": "trainer",
        "env": [{"name": "HOME", "valueFrom": {"fieldRef": {"fieldPath": "metadata.name"}}}],
        "resources": {"limits": {"rdma/hca": 1}},
    }
    users = {
        "containers": [{"name": "side", "image": "x"}, trainer],
        "volumes": [{"name": "shm", "$patch": "delete"}],
    }
    pod = pod_spec({"gpusPerWorker": 1, "podTemplate": {"spec": users}})
    ours, side = pod["containers"]
    assert (ours["image"], side["name"]) == ("trainer:1", "side")
    assert ours["resources"]["limits"] == {"nvidia.com/gpu": 1, "rdma/hca": 1}
    assert [each for each in ours["env"] if each["name"] == "HOME"] == trainer["env"]
    assert [each["name"] for each in pod["volumes"]] == ["tmp"]


DELETE = {"$patch": "delete"}


def test_patch_delete_removes_a_field_of_any_kind():
    trainer = {"name": "trainer", "livenessProbe": DELETE, "ports": [DELETE]}
    users = {
        "securityContext": {"runAsUser": DELETE, "seccompProfile": DELETE, "neverThere": DELETE},
        "runtimeClassName": DELETE,
        "nodeSelector": DELETE,
        "tolerations": DELETE,
        "hostNetwork": DELETE,
        "containers": [trainer],
    }
    pod = pod_spec({"gpusPerWorker": 1, "podTemplate": {"spec": users}}, defaults=POOL)
    assert set(pod["securityContext"]) == {"runAsNonRoot", "runAsGroup", "fsGroup", "fsGroupChangePolicy"}
    assert not {"runtimeClassName", "nodeSelector", "tolerations", "hostNetwork", "dnsPolicy"} & set(pod)
    assert not {"livenessProbe", "ports"} & set(pod["containers"][0])
    assert "$patch" not in json.dumps(pod)


@pytest.mark.parametrize(
    ("patch", "left"),
    [
        ([{"key": "pool"} | DELETE], ["nvidia.com/mig-1g.10gb"]),
        ([{"key": "pool"} | DELETE, {"key": "mine"}], ["nvidia.com/mig-1g.10gb", "mine"]),
        ([{"key": "pool", "operator": "Equal"} | DELETE], ["pool", "nvidia.com/mig-1g.10gb"]),
        ([{"key": "mine"}], ["mine"]),
    ],
)
def test_patch_delete_removes_an_item_of_a_list_without_a_key(patch, left):
    pod = pod_spec({"gpusPerWorker": 1, "podTemplate": {"spec": {"tolerations": patch}}}, defaults=POOL)
    assert [each["key"] for each in pod["tolerations"]] == left


def test_only_a_run_without_storage_asks_autoscalers_to_leave_it():
    def asked(spec, **more):
        annotations = pod_template(training(spec, **more), 0, one_node=False)["metadata"]["annotations"]
        keys = ("karpenter.sh/do-not-disrupt", "cluster-autoscaler.kubernetes.io/safe-to-evict")
        return [annotations.get(key) for key in keys]

    stored = Defaults.model_validate({"image": "trainer:1", "storage": {"claimName": "runs"}})
    assert asked({}) == asked({"storage": {"none": {}}}, defaults=stored) == ["true", "false"]
    assert asked({"storage": S3}) == asked({}, defaults=stored) == [None, None]
    users = {"metadata": {"annotations": {"karpenter.sh/do-not-disrupt": DELETE}}}
    assert asked({"podTemplate": users}) == [None, "false"]


ANY_USER = Defaults(image="trainer:2", pod_security_context={"runAsNonRoot": True})
# As the first release stores them.
OLD = {
    "image": "trainer:1",
    "imagePullSecrets": [],
    "storage": {"none": {}},
    "gpu": {"resourceName": "nvidia.com/gpu", "nodeSelector": {}, "tolerations": []},
}


def test_run_keeps_the_security_context_that_it_began_with():
    assert pod_spec({}, defaults=ANY_USER)["securityContext"] == {"runAsNonRoot": True}
    assert pod_spec({}, status={"defaults": ANY_USER.to_json()})["securityContext"] == {"runAsNonRoot": True}
    assert pod_spec({}, status={"defaults": OLD}, defaults=ANY_USER)["securityContext"] == {
        "runAsNonRoot": True,
        "runAsUser": 65532,
        "runAsGroup": 65532,
        "fsGroup": 65532,
        "fsGroupChangePolicy": "OnRootMismatch",
        "seccompProfile": {"type": "RuntimeDefault"},
    }


def test_new_defaults_are_stored_where_the_first_release_skips_them():
    """It ignores unknown fields at the top, and refuses them inside storage and tolerations."""
    run = training(defaults=ANY_USER.replace(image="trainer:1"))
    annotation = children.job(run, 0, one_node=False)["metadata"]["annotations"][DEFAULTS_ANNOTATION]
    expected = OLD | {"podSecurityContext": {"runAsNonRoot": True}}
    assert decide(run, jobs=[]).status.defaults == json.loads(annotation) == expected


def began_with(stored, spec, where):
    if where == "status":
        return training(spec, {"defaults": stored})
    return training(spec).as_started(json.dumps(stored))


@pytest.mark.parametrize("where", ["status", "job"])
def test_later_operators_defaults_are_read_at_every_depth_and_kept_whole(where):
    new = {"later": {"x": 1}}
    stored = new | {
        "image": "trainer:9",
        "storage": new | {"claimTemplate": new | {"size": "7Gi"}},
        "gpu": new | {"tolerations": [new | {"key": "pool"}]},
    }
    run = began_with(stored, {"gpusPerWorker": 1}, where)
    assert (run.spec_error, run.storage.claim_template.size) == (None, "7Gi")
    assert pod_template(run, 0, one_node=False)["spec"]["tolerations"][0] == {"key": "pool"}
    assert decide(run).status.defaults == stored


@pytest.mark.parametrize("where", ["status", "job"])
def test_default_that_only_a_later_operator_understands_holds_just_the_runs_that_need_it(where):
    stored = {"image": "trainer:9", "storage": {"tape": {}}, "gpu": {"tolerations": [{"operator": "Gt"}]}}
    held = decide(began_with(stored, {}, where), jobs=[])
    assert "cannot read its defaults.storage: upgrade the operator" in held.status.message
    assert (held.status.defaults, list(held.actions)) == (stored, [])
    assert began_with(stored, {"storage": S3}, where).spec_error is None


JSON = st.recursive(
    st.none() | st.integers(0, 9) | st.sampled_from(["trainer", "MASTER_ADDR", "delete", "Always"]),
    lambda inner: (
        st.lists(inner, max_size=2)
        | st.dictionaries(
            st.sampled_from(
                ["spec", "metadata", "labels", "containers", "name", "env", "subdomain", "$patch"]
            ),
            inner,
            max_size=3,
        )
    ),
    max_leaves=8,
)


@given(st.dictionaries(st.sampled_from(["spec", "metadata"]), JSON))
@example({"spec": {"containers": [{"name": "trainer", "env": [{"name": "MASTER_ADDR", "value": "x"}]}]}})
@example(
    {
        "metadata": {"labels": {"training.mnist.dev/uid": "x"}},
        "spec": {"hostname": "x", "restartPolicy": "Always"},
    }
)
def test_no_pod_template_breaks_the_rendezvous_or_the_labels(users):
    run = training({"podTemplate": users, "env": [{"name": "WORLD_SIZE", "value": "9"}]})
    template = pod_template(run, 0, one_node=False)
    pod = template["spec"]
    (ours,) = (each for each in pod["containers"] if isinstance(each, dict) and each.get("name") == "trainer")
    assert {"name": "MASTER_ADDR", "value": f"{run.job_name(0)}-0.{run.stem}"} in ours["env"]
    assert {"name": "WORLD_SIZE", "value": "2"} in ours["env"]
    assert (pod["subdomain"], pod["restartPolicy"], "hostname" in pod) == (run.stem, "Never", False)
    assert run.labels.items() <= template["metadata"]["labels"].items()


def test_users_text_is_not_expanded_by_the_kubelet():
    recipe = {"model": "mine:net", "modelArgs": {"note": "$(HOME) $$", "nothing": None}}
    value = variables(pod_spec({"recipe": recipe}))["MNIST_ASSIGNMENT"]
    assert "$$(HOME) $$$$" in value
    assert Assignment.parse(value.replace("$$", "$")).spec.recipe.model_args == recipe["modelArgs"]


def test_assignment_leaves_out_the_pods_secrets():
    pod = pod_spec({"env": [{"name": "TOKEN", "value": "hunter2"}]})
    assert "hunter2" not in variables(pod)["MNIST_ASSIGNMENT"]


@pytest.mark.parametrize(("when_deleted", "owned"), [("Retain", False), ("Delete", True)])
def test_claim_outlives_its_run_unless_told_otherwise(when_deleted, owned):
    run = training({"storage": {"claimTemplate": {"whenDeleted": when_deleted}}})
    assert ("ownerReferences" in children.claim(run, run.storage.claim_template)["metadata"]) == owned


def test_network_policy_without_metrics_clients_admits_only_the_workers():
    policy = children.network_policy(training(), NetworkPolicySettings(metrics_from=[]))["spec"]
    assert json.dumps(policy["ingress"]) == json.dumps([{"from": [{"podSelector": policy["podSelector"]}]}])


@pytest.mark.parametrize(
    ("spec", "default", "device_class"),
    [
        ({"gpuDeviceClass": "own"}, "pool", "own"),
        ({}, "pool", "pool"),
        ({"gpuResourceName": "nvidia.com/gpu"}, "pool", None),
        ({}, "", None),
    ],
)
def test_gpus_come_from_a_device_class_or_from_the_device_plugin(spec, default, device_class):
    defaults = Defaults(image="trainer:1", gpu={"deviceClass": default})
    run = training({"gpusPerWorker": 2} | spec, defaults=defaults)
    pod = children.job(run, 0, one_node=False)["spec"]["template"]["spec"]
    resources = pod["containers"][0]["resources"]
    if device_class is None:
        assert (resources, "resourceClaims" in pod) == ({"limits": {"nvidia.com/gpu": 2}}, False)
        return
    template = children.gpu_template(run)
    [request] = template["spec"]["spec"]["devices"]["requests"]
    assert (request["exactly"]["deviceClassName"], request["exactly"]["count"]) == (device_class, 2)
    assert resources == {"claims": [{"name": "gpus"}]}
    assert pod["resourceClaims"] == [
        {"name": "gpus", "resourceClaimTemplateName": template["metadata"]["name"]}
    ]
