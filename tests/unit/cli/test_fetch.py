import base64
import hashlib
import io
import json
import os
import shutil
import tarfile
from contextlib import contextmanager
from pathlib import Path

import pytest

from mnist_api.export import INVENTORY
from mnist_api.failure import TrainingError
from mnist_api.names import RECORD_FILE, UID_LABEL
from mnist_client import MnistError
from mnist_client.fetch.archive import unpack
from mnist_client.kube.kubectl import Kubectl
from mnist_client.kube.runs import manifest
from mnist_store import open_folder
from mnist_store.commands import find_folder
from mnist_store.packing import export
from tests.unit.cli.samples import pod, run

FOLDER = "team/demo-0123abcd-0000-0000-0000-0123456789ab"
RELEASED = Path(__file__).parents[2] / "local/released/a4f7adc/runs"
FILES = {
    "manifest.yaml": json.dumps(manifest({"name": "demo"}, {"recipe": {"code": {"configMapName": "c"}}})),
    "model.pt": "weights" * 1000,
    "result.json": "{}",
    "history/0.jsonl": "rows",
    "history/000000-000000-0123abcd.diagnosis.json": "{}",
    "extra.json": "whatever a newer trainer leaves",
}


def files_in(folder):
    files = (path for path in folder.rglob("*") if path.is_file() and path.name != RECORD_FILE)
    return {path.relative_to(folder).as_posix(): path.read_text() for path in files}


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def exported(storage, *, everything=False):
    export(str(storage), FOLDER, stream := io.BytesIO(), everything=everything)
    return stream.getvalue()


@pytest.fixture
def storage(tmp_path_factory, cluster, monkeypatch):
    """A claim with a finished run, and a cluster whose pod exports it."""
    root = tmp_path_factory.mktemp("claim")
    write(root / FOLDER, FILES | {"checkpoints/0/1.ckpt": "state", ".lock": ""})
    place = {"folder": FOLDER, "claimName": "runs"}
    cluster.answers = {
        "get mnist": run(startTime="2026-01-01T00:00:00Z", storage=place, defaults={"image": "trainer:1"}),
        "get persistentvolumeclaim ": {"spec": {"accessModes": ["ReadWriteOnce"]}},
        "get pods": {"items": []},
        "get pod ": pod(0, "a"),
        "get configmap": {"data": {"model.py": "code", "..data": "", "result.json": "not ours"}},
        "create": lambda given: given | {"metadata": given["metadata"] | {"namespace": "team"}},
        "delete": "",
    }

    @contextmanager
    def stream(_, *arguments, write):
        yield io.BytesIO(exported(root, everything="--all" in arguments))

    monkeypatch.setattr(Kubectl, "stream", stream)
    return root


def test_fetched_folder_has_the_small_files_and_the_code(plugin, storage, cluster):
    plugin("fetch", "demo")
    assert files_in(Path("demo")) == FILES | {"model.py": "code"}
    assert [call.line for call in cluster.calls if call.line.startswith("delete pod")]
    assert (
        "checkpoints/0/1.ckpt"
        in json.loads(plugin("fetch", "demo", "--all", "--to=a/b", "-ojson").out)["files"]
    )


def test_nothing_is_overwritten_unless_asked_and_then_only_a_run(plugin, storage):
    write(storage / FOLDER, old := {"history/9.jsonl": "", "work/old/a": "", "work/changes/b": ""})
    plugin("fetch", "demo", "--all")
    write(Path("demo"), mine := dict.fromkeys(["notes.txt", "report.html", "logs/a", "work/old/c"], "mine"))
    before = files_in(Path("demo"))
    assert "pass --overwrite" in plugin("fetch", "demo", code=1).err
    assert "other files than a saved run" in plugin("fetch", "demo", "--to=.", "--overwrite", code=1).err
    assert "cannot write to" in plugin("fetch", "demo", "--to=demo/notes.txt", code=1).err
    assert files_in(Path("demo")) == before
    for name in old:
        open_folder(str(storage / FOLDER)).delete(name)
    write(storage / FOLDER, new := {"model.pt": "newer", "work/changes": "now a file"})
    plugin("fetch", "demo", "--overwrite")
    assert files_in(Path("demo")) == FILES | {"model.py": "code"} | new | mine


@pytest.mark.parametrize("name", ["model.py", "model.pt", "work/new", "work/new/mine"])
def test_users_file_in_the_way_stops_a_fetch_before_any_change(plugin, storage, name):
    plugin("fetch", "demo")
    write(Path("demo"), {name: "mine"})
    write(storage / FOLDER, {"work/new": "theirs"})
    before = files_in(Path("demo"))
    assert f"demo/{name} is not recorded" in plugin("fetch", "demo", "--overwrite", code=1).err
    assert files_in(Path("demo")) == before


def test_folder_that_only_looks_like_a_run_is_never_replaced(plugin, storage):
    write(Path("demo"), mine := {"manifest.yaml": "", "result.json": "{}", "checkpoints/a": "", "work/b": ""})
    assert "other files than a saved run" in plugin("fetch", "demo", "--overwrite", code=1).err
    assert files_in(Path("demo")) == mine


def test_folder_that_an_earlier_release_fetched_is_replaced_but_for_its_work(plugin, storage):
    shutil.copytree(RELEASED / "ddp", "demo", ignore=shutil.ignore_patterns(".*", "checkpoints"))
    assert "work/weights-0.pt is not recorded" in plugin("fetch", "demo", "--overwrite", code=1).err
    shutil.rmtree("demo/work")
    plugin("fetch", "demo", "--overwrite")
    assert files_in(Path("demo")) == FILES | {"model.py": "code"}


def test_link_in_the_target_is_not_written_through(plugin, storage, tmp_path_factory):
    plugin("fetch", "demo")
    Path("demo/work").symlink_to(elsewhere := tmp_path_factory.mktemp("elsewhere"))
    write(storage / FOLDER, {"work/a": ""})
    assert "demo/work is not recorded" in plugin("fetch", "demo", "--overwrite", code=1).err
    assert not list(elsewhere.iterdir())


def test_work_keeps_its_times_modes_links_and_empty_folders(plugin, storage):
    write(
        work := storage / FOLDER / "work",
        {"step-1/weights": "1", "run.sh": "", "private": "", "caf\udce9": ""},
    )
    write(storage, {"cache/blob": "cached"})
    (work / "empty").mkdir(0o700)
    (work / "run.sh").chmod(0o4755)
    (work / "private").chmod(0o600)
    kept = {"latest": "step-1", "again": "latest", "gone": "step-0", "loop": "loop"}
    others = {
        "best": work / "step-1",
        "blob": storage / "cache/blob",
        "cache": storage / "cache",
        "up": "../..",
    }
    for name, target in (kept | others).items():
        (work / name).symlink_to(target)
    times = {
        name: 1_700_000_000 * 10**9 + at for at, name in enumerate(["step-1/weights", "step-1", "latest"])
    }
    for name, time in times.items():
        os.utime(work / name, ns=(time, time), follow_symlinks=False)
    for flags in ([], ["--overwrite"]):
        assert "2 links to something outside" in plugin("fetch", "demo", *flags).err
        got = Path("demo/work")
        links = {each.name: str(each.readlink()) for each in got.iterdir() if each.is_symlink()}
        assert links == kept | {"best": "step-1"}
        assert {name: (got / name).lstat().st_mtime_ns for name in times} == times
        modes = [(got / name).stat().st_mode & 0o7707 for name in ("empty", "private")]
        assert (modes, (got / "run.sh").stat().st_mode & 0o7700) == ([0o700, 0o600], 0o700)
        assert ((got / "blob").read_text(), (got / "caf\udce9").exists()) == ("cached", True)


def tar_of(members):
    """A member is a link if it has a target, and else an empty file."""
    stream, empty = io.BytesIO(), hashlib.sha256().hexdigest()
    for name, target in members.items():
        member = tarfile.TarInfo(name)
        member.type, member.linkname = tarfile.SYMTYPE if target else tarfile.REGTYPE, target
        stream.write(member.tobuf())
    listing = json.dumps({name: target or empty for name, target in members.items()}).encode()
    last = tarfile.TarInfo(INVENTORY)
    last.size = len(listing)
    return io.BytesIO(stream.getvalue() + last.tobuf() + listing + bytes(2048))


@pytest.mark.parametrize(
    "members",
    [
        {"work/a": "../../outside", "work/a/file": ""},
        {"work/a": "../../outside", "work/a/link": "file"},
        {"work/a": "..", "work/b": "a/../outside", "work/b/file": ""},
        {"work/b": "a/../outside", "work/a": ".."},
        {"work/.git": "../../outside"},
    ],
)
def test_link_leads_nothing_out_of_the_folder(tmp_path, members):
    for name in ("inner", "outside"):
        (tmp_path / name).mkdir()
    unpack(tar_of(members), inner := tmp_path / "inner")
    assert not list((tmp_path / "outside").iterdir())
    assert all(each.resolve().is_relative_to(inner) for each in inner.rglob("*"))


def test_number_of_files_has_no_limit(tmp_path):
    """All but one are a repository's, which are checked like any other and cost the disk nothing."""
    names = [*(f"work/.git/{number}" for number in range(100_001)), "work/last"]
    unpack(tar_of(dict.fromkeys(names, "")), tmp_path)
    assert files_in(tmp_path) == {"work/last": ""}


def test_reader_goes_to_the_node_that_has_the_claim_mounted(plugin, storage, cluster):
    holder = pod(0, "gpu-7")
    holder["spec"]["volumes"] = [{"persistentVolumeClaim": {"claimName": "runs"}}]
    cluster.answers["get pods"] = {"items": [pod(1, "other"), holder]}
    plugin("fetch", "demo")
    spec = cluster.created[0]["spec"]
    assert '["gpu-7"]' in json.dumps(spec["affinity"])
    assert spec["volumes"][1]["persistentVolumeClaim"] == {"claimName": "runs", "readOnly": True}


def test_reader_runs_as_the_runs_user_with_its_metadata_but_is_no_worker(plugin, storage, cluster):
    stored = cluster.answers["get mnist"]
    stored["status"]["defaults"]["podSecurityContext"] = {"runAsNonRoot": True, "fsGroup": 7}
    delete = {"$patch": "delete"}
    labels = {UID_LABEL: "uid", "kueue.x-k8s.io/queue-name": "q", "app.kubernetes.io/component": "trainer"}
    metadata = {
        "labels": labels | {"azure.workload.identity/use": "true", "sidecar.istio.io/inject": delete},
        "annotations": {"gke-gcsfuse/volumes": "true", "prometheus.io/scrape": "true"},
        "finalizers": ["example.com/keep"],
    }
    wishes = {"securityContext": {"fsGroup": delete}, "tolerations": delete, "serviceAccountName": delete}
    metadata["labels"] |= {"apart": "1", "spread": "1"}
    apart = {"labelSelector": {"matchExpressions": [{"key": "apart", "operator": "Exists"}]}}
    wishes["affinity"] = {"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [apart]}}
    wishes["topologySpreadConstraints"] = [{"labelSelector": {"matchLabels": {"spread": "1"}}}]
    stored["spec"] = {"podTemplate": {"metadata": metadata, "spec": wishes}}
    plugin("fetch", "demo")
    [made] = cluster.created
    assert made["spec"]["securityContext"] == {"runAsNonRoot": True}
    assert made["metadata"] == {
        "name": made["metadata"]["name"],
        "labels": {
            "azure.workload.identity/use": "true",
            "app.kubernetes.io/managed-by": "kubectl-mnist",
            "app.kubernetes.io/component": "fetch",
        },
        "annotations": {"gke-gcsfuse/volumes": "true", "linkerd.io/inject": "disabled"},
    }
    assert "$patch" not in json.dumps(made)


def test_reader_that_cannot_start_is_explained_and_removed(plugin, storage, cluster, clock):
    cluster.answers["get pod "] = pod(0, None)
    assert "untolerated taint" in plugin("fetch", "demo", code=1).err
    assert (cluster.calls[-1].line.startswith("delete pod"), list(Path().iterdir())) == (True, [])


def test_run_without_storage_says_so(plugin, cluster):
    cluster.answers["get"] = run(startTime="2026-01-01T00:00:00Z", defaults={"image": "i"})
    assert "has no storage" in plugin("fetch", "demo", code=1).err


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        *(
            (name, tarfile.REGTYPE)
            for name in (
                "../out",
                "/out",
                "a/../../out",
                "a\\..\\out",
                "C:out",
                ".git/config",
                "work/../../out",
            )
        ),
        *(
            ("model.pt", kind)
            for kind in (tarfile.SYMTYPE, tarfile.LNKTYPE, tarfile.FIFOTYPE, tarfile.CHRTYPE)
        ),
    ],
)
def test_only_plain_files_below_the_folder_are_unpacked(tmp_path, name, kind):
    member, stream = tarfile.TarInfo(name), io.BytesIO()
    member.type, member.linkname = kind, "../out"
    with tarfile.open(fileobj=stream, mode="w") as archive:
        archive.addfile(member, io.BytesIO())
    (inner := tmp_path / "inner").mkdir()
    with pytest.raises(MnistError, match="which no run leaves"):
        unpack(io.BytesIO(stream.getvalue()), inner)
    assert list(tmp_path.rglob("*")) == [inner]


def test_transfer_that_is_cut_anywhere_or_altered_is_refused(storage, tmp_path):
    whole = exported(storage)
    cuts = [whole[:size] for size in range(0, len(whole.rstrip(b"\0")), 256)]
    for number, damaged in enumerate([*cuts, whole.replace(b"rows", b"cows")]):
        (folder := tmp_path / str(number)).mkdir()
        with pytest.raises(MnistError, match="cut short or damaged"):
            unpack(io.BytesIO(damaged), folder)


def test_deleted_runs_folder_is_found_by_name_unless_it_has_a_namesake(storage):
    write(storage / FOLDER.replace("demo", "demo-2"), FILES)
    assert find_folder(str(storage), "team/demo") == FOLDER
    with pytest.raises(TrainingError, match=r"holds no folder of team/de\.o"):
        find_folder(str(storage), "team/de.o")
    write(storage / FOLDER.replace("abcd", "dcba"), FILES)
    with pytest.raises(TrainingError, match=f"2 runs were named demo: pass --folder {FOLDER} or"):
        find_folder(str(storage), "team/demo")


def test_scripts_files_keep_their_names_and_are_not_read_with_its_own_image(plugin, storage, cluster):
    stored = cluster.answers["get mnist"]
    stored["spec"] = {"script": {"command": ["python"]}, "image": "nvidia:1"}
    stored["status"]["defaults"]["supervisorImage"] = "supervisor:1"
    work = {f"work/{name}": name for name in (".gitignore", "-x/epoch=1, (é).ckpt", "..a/b")}
    write(storage / FOLDER, work | {"work/clone/.git/config": "", "work/clone/.git/HEAD": ""})
    assert "git repository is left out" in plugin("fetch", "demo").err
    assert {name: text for name, text in files_in(Path("demo")).items() if "work/" in name} == work
    assert cluster.created[0]["spec"]["containers"][0]["image"] == "supervisor:1"


def test_recipes_project_is_unpacked_beside_its_model_and_nowhere_else(plugin, storage, cluster):
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w:gz") as archive:
        for name in ("nets/__init__.py", "../out.py", "result.json"):
            archive.addfile(tarfile.TarInfo(name), io.BytesIO())
    cluster.answers["get configmap"] = {
        "binaryData": {"code.tar.gz": base64.b64encode(packed.getvalue()).decode()}
    }
    plugin("fetch", "demo")
    assert files_in(Path()) == {
        f"demo/{name}": text for name, text in (FILES | {"nets/__init__.py": ""}).items()
    }


@pytest.mark.parametrize("kind", [{"recipe": {}}, {"script": {"command": ["python"]}}])
@pytest.mark.parametrize(
    ("own", "is_charts", "flags", "image"),
    [
        (None, True, [], "trainer:1"),
        (None, False, [], "supervisor:1"),
        ("mine:1", True, [], "supervisor:1"),
        ("mine:1", True, ["--image=other:1"], "other:1"),
    ],
)
def test_storage_is_read_with_an_image_of_the_chart(
    plugin, storage, cluster, kind, own, is_charts, flags, image
):
    stored = cluster.answers["get mnist"]
    stored["spec"] = kind | {"image": own}
    stored["status"]["defaults"] |= {"supervisorImage": "supervisor:1", "imageHasSupervisor": is_charts}
    plugin("fetch", "demo", *flags)
    assert cluster.created[0]["spec"]["containers"][0]["image"] == image
