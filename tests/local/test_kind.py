"""The kind driver with the real kind. Docker, kubectl and Helm are stand-ins, so no cluster starts."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest
from ruamel.yaml import YAML

from tests.programs import require_program

pytestmark = pytest.mark.patient

ROOT = Path(__file__).parents[2]
STAND_INS = Path(__file__).parent / "stand_ins"
NODES = ["mnist-operator-control-plane", "mnist-operator-worker", "mnist-operator-worker2"]


class Machine:
    """Has a cache of its own, in a folder whose name a shell and YAML could both misread."""

    def __init__(self, folder):
        self.engine, self.cache = folder / "engine", folder / "Jo's #cache"
        (self.engine / "nodes").mkdir(parents=True)
        programs = self.cache / "tools/client/bin"
        programs.mkdir(parents=True)
        shutil.copy(Path(require_program("helm")).parents[1] / ".packages", programs.parent)
        for name, stand_in in {"docker": "docker", "kubectl": "record", "helm": "record"}.items():
            (programs / name).symlink_to(STAND_INS / stand_in)
        (self.cache / "tools/kind").symlink_to(Path(require_program("kind")).parents[1])

    def cluster(self, *arguments, status=0, **variables):
        (self.engine / "calls").write_text("")
        environment = {
            "PATH": os.environ["PATH"],
            "HOME": str(self.engine),
            "ENGINE": str(self.engine),
            "MNIST_CLUSTER_HOME": str(self.cache),
            "MNIST_CLUSTER_DRIVER": "kind",
        }
        done = subprocess.run(
            [ROOT / "hack/cluster", *arguments], env=environment | variables, capture_output=True, text=True
        )
        assert done.returncode == status, done.stderr
        return done

    def calls(self, beginning):
        return [
            call for call in (self.engine / "calls").read_text().splitlines() if call.startswith(beginning)
        ]

    def nodes(self):
        return sorted(node.name for node in (self.engine / "nodes").iterdir())

    def file(self, node, name):
        return (self.engine / "nodes" / node / name).read_text()

    def registration(self):
        documents = YAML(typ="safe").load_all(self.file(NODES[0], "kubeadm.conf"))
        return next(each for each in documents if each["kind"] == "InitConfiguration")["nodeRegistration"]


@pytest.fixture
def machine(tmp_path):
    # Any other kind or Helm would be replaced by a download.
    if not all((Path(require_program(name)).parents[1] / ".packages").exists() for name in ("kind", "helm")):
        pytest.skip(
            'kind and Helm are not those of hack/cluster tools: set PATH="$(hack/cluster path):$PATH"'
        )
    return Machine(tmp_path)


def test_one_node_has_the_native_nodes_kubernetes_and_leaves_the_users_kubeconfig_alone(machine):
    machine.cluster("up")
    [run] = machine.calls("docker run")
    minor = run.partition(" kindest/node:v")[2].partition("@")[0].rpartition(".")[0]
    assert f"\nKUBERNETES={minor}\n" in (ROOT / "hack/node/tools.sh").read_text()
    assert "taints" not in machine.registration(), "kind would fail to remove a taint that is not there"
    assert not (machine.engine / ".kube").exists()

    seen = machine.cluster("exec", "sh", "-c", 'echo "$MNIST_TEST_CLUSTER"; cat "$KUBECONFIG"').stdout
    assert seen.startswith("kind\n")
    assert "current-context: kind-mnist-operator" in seen
    machine.cluster("install")
    assert "storage" not in machine.calls("helm upgrade")[0]  # the chart's default fits kind's class

    machine.cluster("down")
    assert (machine.nodes(), (machine.cache / "node").exists()) == ([], False)
    assert "run hack/cluster up" in machine.cluster("exec", "true", status=1).stderr


def test_three_nodes_all_take_pods_and_share_their_volumes(machine):
    machine.cluster("up", MNIST_CLUSTER_NODES="3")
    assert (machine.nodes(), machine.registration()["taints"]) == (NODES, [])
    [patch] = machine.calls("kubectl --namespace local-path-storage patch")
    config = json.loads(json.loads(patch.partition("--patch ")[2])["data"]["config.json"])
    mount = f"--volume={machine.cache}/node/shared-volumes:{config['sharedFileSystemPath']} "
    assert [mount in run for run in machine.calls("docker run")] == [True] * 3

    machine.cluster("install")
    images = [f"localhost/mnist-{part}:dev" for part in ("operator", "trainer", "supervisor")]
    images.append("localhost/pause:1")
    assert [machine.file(node, "images").split() for node in NODES] == [images] * 3
    assert "accessModes" not in machine.calls("helm upgrade")[0]


def test_install_builds_from_the_index_given_and_loads_only_what_changed(machine):
    machine.cluster("up")
    machine.cluster("install", TORCH_INDEX="http://127.0.0.1/whl/cpu")
    assert ["/whl/cpu " in build for build in machine.calls("docker build")] == [True] * 3
    machine.cluster("install", TRAINER_ID="2", TORCH_INDEX="")
    assert ["TORCH_INDEX" in build for build in machine.calls("docker build")] == [False] * 3
    assert [save.split()[-1] for save in machine.calls("docker save")] == ["localhost/mnist-trainer:dev"]

    shutil.rmtree(machine.engine / "nodes" / NODES[0])  # as `docker system prune` does after a reboot
    machine.cluster("up")
    machine.cluster("install", TRAINER_ID="2")
    assert len(machine.file(NODES[0], "images").split()) == 3


def test_up_again_starts_stopped_nodes_and_finds_their_address(machine):
    machine.cluster("up")
    (kubeconfig := machine.cache / "node/kubeconfig").unlink()
    machine.cluster("up")
    assert (machine.calls("docker run"), machine.calls("docker start")) == ([], [f"docker start {NODES[0]}"])
    assert kubeconfig.exists()


@pytest.mark.parametrize(
    ("variables", "fix"),
    [
        ({"MNIST_CLUSTER_NODES": "three"}, "a number from 1 to 9"),
        ({"DOCKER_REFUSAL": "Cannot connect to the Docker daemon"}, "start Docker"),
        ({"DOCKER_REFUSAL": "permission denied while trying to connect"}, "join the group docker"),
    ],
)
def test_obstacle_is_one_line_with_its_fix(machine, variables, fix):
    [line] = machine.cluster("up", status=1, **variables).stderr.splitlines()
    assert fix in line
    assert machine.nodes() == []
