"""What the Helm chart renders, and which values it refuses. Needs helm, but no cluster."""

import json
import os
import subprocess
import tomllib
from pathlib import Path
from typing import Any

import pytest
from ruamel.yaml import YAML

from mnist_api.pod import POD_SECURITY
from mnist_operator.settings import ChartSettings
from tests.programs import require_program

ROOT = Path(__file__).parent.parent
CHART = ROOT / "charts/mnist-operator"
Json = dict[str, Any]

OPERATOR_PERMISSIONS = {
    ("training.mnist.dev", "mnisttrainings"): {"get", "list", "watch"},
    ("training.mnist.dev", "mnisttrainings/status"): {"update"},
    ("training.mnist.dev", "mnisttrainings/finalizers"): {"update"},
    ("batch", "jobs"): {"get", "list", "watch", "create", "delete"},
    ("batch", "jobs/status"): {"patch"},
    ("resource.k8s.io", "resourceclaimtemplates"): {"get", "create"},
    ("", "pods"): {"list", "watch", "patch", "delete"},
    ("", "services"): {"get", "create", "delete"},
    ("", "persistentvolumeclaims"): {"get", "create", "patch"},
    ("", "secrets"): {"create"},
    ("networking.k8s.io", "networkpolicies"): {"get", "create"},
    ("", "events"): {"list", "create"},
    ("kueue.x-k8s.io", "workloads"): {"list"},
}
NODE_PERMISSIONS = {("", "nodes"): {"get", "list", "watch"}}
NODE_LEASE_PERMISSIONS = {("coordination.k8s.io", "leases"): {"get"}}
LEASE_PERMISSIONS = {("coordination.k8s.io", "leases"): {"get", "create", "update"}}


@pytest.fixture(autouse=True)
def _needs_helm() -> None:
    require_program("helm")


def helm(*arguments: str, values: Json | None = None) -> subprocess.CompletedProcess[str]:
    return subprocess.run(
        ["helm", *arguments, str(CHART), "--namespace", "mnist-system", "--values", "-"],
        input=json.dumps(values or {}),
        env={**os.environ, "KUBECONFIG": os.devnull},
        capture_output=True,
        text=True,
    )


def render(values: Json | None = None, *, release: str = "mnist-operator") -> list[Json]:
    result = helm("template", release, "--skip-tests", values=values)
    assert result.returncode == 0, result.stderr
    return [item for item in YAML(typ="safe").load_all(result.stdout) if item]


def of_kind(objects: list[Json], kind: str) -> list[Json]:
    return [item for item in objects if item["kind"] == kind]


def operator_pod(values: Json | None = None) -> Json:
    [deployment] = of_kind(render(values), "Deployment")
    template: Json = deployment["spec"]["template"]
    return template


def operator_settings(values: Json, monkeypatch: pytest.MonkeyPatch) -> ChartSettings:
    """What the operator itself makes of the environment that the chart gives it."""
    for variable in operator_pod(values)["spec"]["containers"][0]["env"]:
        monkeypatch.setenv(variable["name"], variable.get("value", "").replace("$$", "$"))  # as the kubelet
    return ChartSettings.from_environment()


def permissions(roles: list[Json]) -> dict[tuple[str, str], set[str]]:
    granted: dict[tuple[str, str], set[str]] = {}
    for rule in (rule for role in roles for rule in role["rules"]):
        for group in rule["apiGroups"]:
            for resource in rule["resources"]:
                granted.setdefault((group, resource), set()).update(rule["verbs"])
    return granted


def bound_roles(objects: list[Json]) -> dict[str | None, Json]:
    """The roles bound to the operator's account, by namespace; None is the whole cluster."""
    [deployment] = of_kind(objects, "Deployment")
    account = deployment["spec"]["template"]["spec"]["serviceAccountName"]
    assert [item["metadata"]["name"] for item in of_kind(objects, "ServiceAccount")] == [account]
    roles = {}
    for binding in of_kind(objects, "ClusterRoleBinding") + of_kind(objects, "RoleBinding"):
        assert binding["subjects"] == [
            {"kind": "ServiceAccount", "name": account, "namespace": "mnist-system"}
        ]
        namespace = binding["metadata"].get("namespace")
        [roles[namespace]] = [
            role
            for role in of_kind(objects, binding["roleRef"]["kind"])
            if role["metadata"]["name"] == binding["roleRef"]["name"]
            and role["metadata"].get("namespace") == namespace
        ]
    return roles


@pytest.mark.parametrize("path", sorted(CHART.glob("values-*.yaml")), ids=lambda path: path.name)
def test_values_file_passes_strict_lint_and_suits_the_operator(
    path: Path, monkeypatch: pytest.MonkeyPatch
) -> None:
    values = YAML(typ="safe").load(path)
    result = helm("lint", "--strict", values=values)
    assert result.returncode == 0, result.stdout + result.stderr
    pool = operator_settings(values, monkeypatch).defaults.gpu.to_json()
    assert values.get("defaults", {}).get("gpu", {}).items() <= pool.items()


@pytest.mark.parametrize("values", [{}, {"watchNamespaces": ["a", "b"], "rbac": {"aggregate": False}}])
def test_chart_passes_strict_lint(values: Json) -> None:
    result = helm("lint", "--strict", values=values)
    assert result.returncode == 0, result.stdout + result.stderr


def test_chart_images_and_package_share_one_version(monkeypatch: pytest.MonkeyPatch) -> None:
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    chart = YAML(typ="safe").load(CHART / "Chart.yaml")
    values = {"image": {"registry": "localhost:5000/ml"}}
    assert chart["version"] == chart["appVersion"] == version
    assert (
        operator_pod(values)["spec"]["containers"][0]["image"]
        == f"localhost:5000/ml/mnist-operator:{version}"
    )
    assert (
        operator_settings(values, monkeypatch).defaults.image == f"localhost:5000/ml/mnist-trainer:{version}"
    )


def test_only_the_charts_own_image_is_trusted_to_hold_the_supervisor(monkeypatch: pytest.MonkeyPatch) -> None:
    ours = operator_settings({"image": {"registry": "r", "tag": "1"}}, monkeypatch).defaults
    assert (ours.supervisor_image, ours.image_has_supervisor) == ("r/mnist-supervisor:1", True)
    theirs = operator_settings({"defaults": {"image": "a:1", "supervisorImage": "b:1"}}, monkeypatch).defaults
    assert (theirs.supervisor_image, theirs.image_has_supervisor) == ("b:1", False)


def test_upgrades_reach_the_crd_and_uninstall_keeps_it() -> None:
    [crd] = of_kind(render(), "CustomResourceDefinition")
    assert crd["metadata"]["annotations"]["helm.sh/resource-policy"] == "keep"


def test_operator_has_exactly_the_permissions_it_needs() -> None:
    roles = bound_roles(render())
    assert set(roles) == {None, "mnist-system", "kube-node-lease"}
    assert permissions([roles["kube-node-lease"]]) == NODE_LEASE_PERMISSIONS
    assert permissions([roles["mnist-system"]]) == LEASE_PERMISSIONS
    assert permissions([roles[None]]) == OPERATOR_PERMISSIONS | NODE_PERMISSIONS


def test_confined_operator_may_be_let_read_nodes() -> None:
    roles = bound_roles(render({"watchNamespaces": ["a"], "rbac": {"readNodes": True}}))
    assert permissions([roles[None]]) == NODE_PERMISSIONS
    assert permissions([roles["kube-node-lease"]]) == NODE_LEASE_PERMISSIONS


def test_confined_operator_has_rights_only_in_its_namespaces(monkeypatch: pytest.MonkeyPatch) -> None:
    values = {"watchNamespaces": ["team-a", "123"]}
    roles = bound_roles(render(values))
    assert permissions([roles.pop("mnist-system")]) == LEASE_PERMISSIONS
    assert set(roles) == {"team-a", "123"}
    assert all(permissions([role]) == OPERATOR_PERMISSIONS for role in roles.values())
    assert operator_settings(values, monkeypatch).namespaces == ["team-a", "123"]


@pytest.mark.parametrize(("built_in", "may_write"), [("view", False), ("edit", True), ("admin", True)])
def test_built_in_roles_cover_runs_but_never_write_status(built_in: str, may_write: bool) -> None:
    label = f"rbac.authorization.k8s.io/aggregate-to-{built_in}"
    roles = [
        role for role in of_kind(render(), "ClusterRole") if role["metadata"]["labels"].get(label) == "true"
    ]
    granted = {resource: verbs for (_, resource), verbs in permissions(roles).items()}
    assert {"get", "list", "watch"} <= granted["mnisttrainings"]
    assert ("create" in granted["mnisttrainings"]) == may_write
    assert ("patch" in granted["mnisttrainings/scale"]) == may_write
    assert granted["mnisttrainings/status"] <= {"get", "list", "watch"}


def test_confined_install_can_do_without_cluster_roles() -> None:
    assert not of_kind(render({"watchNamespaces": ["a"], "rbac": {"aggregate": False}}), "ClusterRole")


def test_operator_pod_is_locked_down() -> None:
    pod = operator_pod()["spec"]
    assert pod["securityContext"] == {"runAsNonRoot": True, "seccompProfile": {"type": "RuntimeDefault"}}
    assert [container["securityContext"] for container in pod["containers"]] == [
        {"allowPrivilegeEscalation": False, "readOnlyRootFilesystem": True, "capabilities": {"drop": ["ALL"]}}
    ]


def test_two_replicas_share_one_lease(monkeypatch: pytest.MonkeyPatch) -> None:
    [deployment] = of_kind(render(), "Deployment")
    assert deployment["spec"]["replicas"] == 2
    assert operator_settings({}, monkeypatch).lease == "mnist-system/mnist-operator"


def test_network_policy_admits_the_operator_and_monitoring(monkeypatch: pytest.MonkeyPatch) -> None:
    operator, monitoring = operator_settings({}, monkeypatch).network_policy.metrics_from
    assert operator["namespaceSelector"] == {"matchLabels": {"kubernetes.io/metadata.name": "mnist-system"}}
    assert operator["podSelector"]["matchLabels"].items() <= operator_pod()["metadata"]["labels"].items()
    assert monitoring == {"namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": "monitoring"}}}
    assert operator_settings({"networkPolicy": {"enabled": False}}, monkeypatch).network_policy is None


def test_with_no_values_each_run_gets_a_claim_of_the_default_class(monkeypatch):
    template = operator_settings({}, monkeypatch).defaults.storage.claim_template
    assert (template.size, template.storage_class_name, template.when_deleted) == ("10Gi", None, "Retain")


@pytest.mark.parametrize(
    "storage",
    [
        {"claimName": "runs"},
        {"claimTemplate": {"size": "5Gi", "accessModes": ["ReadWriteMany"], "whenDeleted": "Delete"}},
        {"s3": {"url": 's3://bucket/it\'s "here": {{ x }} $(HOME) $$', "secretName": "keys"}},
        {"none": {}},
    ],
)
def test_operator_reads_the_defaults_as_they_were_set(storage: Json, monkeypatch: pytest.MonkeyPatch) -> None:
    defaults = {
        "image": "localhost/mine:1",
        "supervisorImage": "localhost/lender:1",
        "imagePullPolicy": "Always",
        "imagePullSecrets": [{"name": "pull"}],
        "storage": storage,
        "priorityClassName": "batch",
        "podSecurityContext": POD_SECURITY | {"runAsUser": 1000710000, "runAsGroup": 0},
        "gpu": {
            "resourceName": "nvidia.com/mig-1g.10gb",
            "deviceClass": "mig.nvidia.com",
            "nodeSelector": {"pool": "gpu"},
            "tolerations": [{"key": "pool", "operator": "Exists"}],
            "runtimeClassName": "nvidia",
        },
    }
    settings = operator_settings({"defaults": defaults}, monkeypatch)
    read = settings.defaults.model_dump(by_alias=True, exclude_unset=True)
    assert read == defaults | {"imageHasSupervisor": False}


@pytest.mark.parametrize(
    ("stated", "expected"),
    [
        ({}, POD_SECURITY),
        ({"runAsNonRoot": False, "runAsUser": 0}, POD_SECURITY | {"runAsNonRoot": False, "runAsUser": 0}),
        (dict.fromkeys(POD_SECURITY.keys() - {"fsGroup"}), {"fsGroup": 65532}),
        (dict.fromkeys(POD_SECURITY.keys() - {"seccompProfile"}, "") | {"seccompProfile": None}, {}),
    ],
)
def test_security_context_is_merged_and_its_fields_can_be_removed(
    stated: Json, expected: Json, monkeypatch: pytest.MonkeyPatch
) -> None:
    settings = operator_settings({"defaults": {"podSecurityContext": stated}}, monkeypatch)
    assert settings.defaults.pod_security_context == expected


def test_openshift_values_leave_every_id_to_the_cluster(monkeypatch: pytest.MonkeyPatch) -> None:
    values = YAML(typ="safe").load(CHART / "values-openshift.yaml")
    ids = ("runAsUser", "runAsGroup", "fsGroup")
    rest = {key: value for key, value in POD_SECURITY.items() if key not in ids}
    assert operator_settings(values, monkeypatch).defaults.pod_security_context == rest
    everything = helm("template", "mnist-operator", values=values).stdout
    assert "kind: Pod\n" in everything  # that of `helm test`
    assert not [key for key in ids if f"{key}:" in everything]


def test_pod_settings_reach_the_pod_and_cannot_break_its_selector() -> None:
    placement = {"nodeSelector": {"pool": "system"}, "tolerations": [{"operator": "Exists"}]}
    labels = {"team": "ml", "app.kubernetes.io/name": "other"}
    pod = operator_pod({**placement, "podLabels": labels, "image": {"pullSecrets": [{"name": "pull"}]}})
    assert {key: pod["spec"][key] for key in placement} == placement
    assert pod["spec"]["imagePullSecrets"] == [{"name": "pull"}]
    assert pod["metadata"]["labels"]["team"] == "ml"
    assert pod["metadata"]["labels"]["app.kubernetes.io/name"] == "mnist-operator"


def test_metrics_service_selects_the_operator() -> None:
    [service] = of_kind(render(), "Service")
    pod = operator_pod()
    assert service["spec"]["selector"].items() <= pod["metadata"]["labels"].items()
    assert service["spec"]["ports"][0]["targetPort"] == pod["spec"]["containers"][0]["ports"][0]["name"]


def test_longest_release_name_gives_a_legal_service_name() -> None:
    [service] = of_kind(render(release="r" * 53), "Service")
    assert len(service["metadata"]["name"]) <= 63


@pytest.mark.parametrize(
    ("values", "named"),
    [
        ({"watchNamespace": ["a"]}, "watchNamespace"),
        ({"watchNamespaces": "a,b"}, "watchNamespaces"),
        ({"watchNamespaces": ["Team A"]}, "watchNamespaces"),
        ({"image": {"registry": "https://localhost"}}, "registry"),
        ({"image": {"pullPolicy": "Sometimes"}}, "pullPolicy"),
        ({"defaults": {"podSecurityContext": {"runAsUser": "1000"}}}, "runAsUser"),
        ({"defaults": {"podSecurityContext": {"runAsUsr": 1000}}}, "runAsUsr"),
        ({"defaults": {"imagePullSecrets": ["pull"]}}, "imagePullSecrets"),
        ({"defaults": {"storage": {"claimName": "runs", "none": {}}}}, "storage"),
        ({"defaults": {"storage": {"claimTemplate": {"size": "1 GB"}}}}, "size"),
        ({"defaults": {"storage": {"s3": {"url": "bucket"}}}}, "url"),
    ],
)
def test_bad_value_is_refused_by_name(values: Json, named: str) -> None:
    result = helm("template", "mnist-operator", values=values)
    assert result.returncode != 0
    assert "schema" in result.stderr
    assert named in result.stderr


@pytest.mark.parametrize(
    ("version", "installs"), [("1.28.9", False), ("1.29.0", True), ("1.31.2-gke.100", True)]
)
def test_kubernetes_must_have_per_index_backoff(version: str, installs: bool) -> None:
    result = helm("template", "mnist-operator", "--kube-version", version)
    assert (result.returncode == 0) == installs, result.stderr
