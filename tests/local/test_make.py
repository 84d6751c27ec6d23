"""What make does around the work: which machines it refuses, what becomes of .venv, and how it fails."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from hack.install import TORCH, Machine, obstacle

pytestmark = pytest.mark.patient

ROOT = Path(__file__).parents[2]
LINUX = Machine((3, 11, 0), "CPython", "Linux", "x86_64", (2, 28))
MAC = Machine((3, 14, 2), "CPython", "Darwin", "arm64", (14, 0))
# A project without dependencies, so that the real pip needs no index.
BACKEND = """
import zipfile

def build_editable(folder, *_, **__):
    with zipfile.ZipFile(f"{folder}/tiny-1-py3-none-any.whl", "w") as wheel:
        wheel.writestr("tiny-1.dist-info/METADATA", "Metadata-Version: 2.1\\nName: tiny\\nVersion: 1\\n")
        wheel.writestr("tiny-1.dist-info/WHEEL", "Wheel-Version: 1.0\\nRoot-Is-Purelib: true\\n")
        wheel.writestr("tiny-1.dist-info/RECORD", "")
    return "tiny-1-py3-none-any.whl"
"""


def test_wheels_described_are_those_of_the_pinned_torch():
    assert f"torch=={TORCH}" in (ROOT / "requirements/torch.txt").read_text().splitlines()


@pytest.mark.parametrize(
    "machine", [LINUX, LINUX._replace(processor="aarch64"), MAC, MAC._replace(build="free-threaded")]
)
def test_machine_with_a_wheel_is_accepted(machine):
    assert obstacle(machine) == ""


@pytest.mark.parametrize(
    ("machine", "words"),
    [
        (LINUX._replace(python=(3, 10, 13)), "3.10.13 is too old: name a Python from 3.11 to 3.14"),
        (LINUX._replace(python=(3, 15, 0)), "Python 3.15.0: name a Python from 3.11 to 3.14"),
        (LINUX._replace(python=(3, 14, 1)), "torchvision refuses Python 3.14.1"),
        (LINUX._replace(python=(3, 13, 5), build="free-threaded"), "free-threaded 3.13.5"),
        (LINUX._replace(build="PyPy"), "PyPy"),
        (LINUX._replace(release=(2, 27)), "glibc before 2.28"),
        (LINUX._replace(release=()), "musl"),
        (LINUX._replace(processor="ppc64le"), "ppc64le"),
        (LINUX._replace(system="FreeBSD"), "FreeBSD"),
        (MAC._replace(release=(13, 7)), "macOS before 14"),
        # Another Python would not help here, so that is not the advice.
        (MAC._replace(processor="x86_64", python=(3, 9, 6)), "Intel Mac"),
    ],
)
def test_machine_without_a_wheel_is_told_why(machine, words):
    assert words in obstacle(machine)


@pytest.fixture
def project(tmp_path):
    for name in ("hack", "requirements"):
        (tmp_path / name).mkdir()
    for name in ("Makefile", "hack/install.py"):
        shutil.copy(ROOT / name, tmp_path / name)
    for name in ("torch.txt", "constraints.txt"):
        (tmp_path / "requirements" / name).touch()
    (tmp_path / "backend.py").write_text(BACKEND)
    (tmp_path / "pyproject.toml").write_text(
        '[build-system]\nrequires = []\nbuild-backend = "backend"\nbackend-path = ["."]\n'
    )
    return tmp_path


def make(project, *arguments):
    environment = {"PATH": os.environ["PATH"], "PIP_NO_INDEX": "1", "PIP_CONFIG_FILE": os.devnull}
    return subprocess.run(["make", *arguments], cwd=project, env=environment, capture_output=True, text=True)


def test_python_without_a_wheel_is_refused_before_anything_is_made(project):
    python = project / "future.py"
    python.write_text(
        "import runpy, sys\nsys.version_info = (3, 15, 0)\ndel sys.argv[0]\n"
        "runpy.run_path(sys.argv[0], run_name='__main__')"
    )
    for name, words in [
        (f"{sys.executable} {python}", "no wheel for Python 3.15.0"),
        ("pithon", "not installed"),
    ]:
        done = make(project, "run", f"PYTHON={name}")
        assert (done.returncode, done.stdout) == (2, "")
        assert words in done.stderr.splitlines()[0]
        assert not (project / ".venv").exists()


def test_failed_first_install_leaves_no_venv(project):
    (project / "requirements/torch.txt").write_text(f"torch=={TORCH}")
    assert "pip could not install" in make(project, "run", f"PYTHON={sys.executable}").stderr
    assert not (project / ".venv").exists()


def test_venv_follows_the_named_python_and_the_requirements(project):
    other = project / ".venv/bin/python"
    other.parent.mkdir(parents=True)
    other.write_text("#!/bin/sh\necho /another/python; echo 783")
    other.chmod(0o755)
    (project / ".venv/.everything").touch()
    done = make(project, "setup", f"PYTHON={sys.executable}")
    assert (done.returncode, "replacing .venv" in done.stdout) == (0, True), done.stderr
    assert list(project.glob(".venv/lib/*/site-packages/tiny-1.dist-info"))
    for same in ([], [f"PYTHON={sys.executable}"]):
        done = make(project, "setup", *same)
        assert (done.returncode, done.stdout) == (0, "")

    (project / "requirements/torch.txt").write_text(f"torch=={TORCH}")
    for target in ("setup", "run"):
        assert "pip could not install" in make(project, target).stderr
    assert other.exists(), "gigabytes that worked are not thrown away"


@pytest.mark.skipif(bool(shutil.which("micromamba", path=os.defpath)), reason="there is nothing to fetch")
def test_micromamba_is_fetched_with_the_named_python(tmp_path):
    python = tmp_path / "python"
    python.write_text('#!/bin/sh\necho "asked for $1 $2"; exit 1')
    python.chmod(0o755)
    environment = {"PATH": os.defpath, "MNIST_CLUSTER_HOME": str(tmp_path), "PYTHON": str(python)}
    script = "source hack/node/settings.sh; source hack/node/tools.sh; install_kind"
    done = subprocess.run(["bash", "-c", script], cwd=ROOT, env=environment, capture_output=True, text=True)
    assert done.returncode == 1
    assert "asked for -m venv" in done.stderr
    assert f"{python} could not fetch it" in done.stderr.splitlines()[-1]


def test_cluster_that_failed_to_start_is_the_last_thing_that_make_test_says(tmp_path):
    """The real script, with stand-ins for all that it calls."""
    for name in ("hack/test", "hack/node/settings.sh"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, tmp_path / name)
    for name, body in {
        "hack/cluster": '[ "$1" != up ] || { echo "the kubelet is silent" >&2; exit 1; }',
        "hack/spare": 'exec "$@"',
        ".venv/bin/python": "",
        ".venv/bin/pytest": "sleep 0.3; echo tests passed",
    }.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / name).chmod(0o755)
    (tmp_path / "Makefile").write_text("lint:\n")
    done = subprocess.run(
        [tmp_path / "hack/test"],
        env={"PATH": os.environ["PATH"], "MNIST_CLUSTER_HOME": str(tmp_path)},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    assert done.returncode == 1
    assert done.stdout.splitlines()[-2:] == [
        "the kubelet is silent",
        f"prepare-cluster failed: the whole log is {tmp_path}/log/prepare-cluster",
    ]
