"""Sweeps and the client's options, as far as they need no cluster."""

import json
from pathlib import Path

import numpy as np
import pytest

from mnist_api.documents import parse_documents
from mnist_api.names import SWEEP_ANNOTATION, SWEEP_LABEL, UID_LABEL
from mnist_client import Client, MnistError, RunFailedError, WaitTimeoutError
from mnist_client.kube.connection import ClusterError
from tests.unit.cli.samples import result, run


def specs(plugin, *arguments):
    return [each["spec"] for each in parse_documents(plugin("submit", "s", "--dry-run", *arguments).out)]


def member(number, values, phase="Succeeded", **figures):
    resource = run(f"s-{number}", phase=phase, reason="Exception", message="broken")
    resource["status"] |= {"result": result(**figures)} if figures else {}
    resource["metadata"] |= {"uid": str(number), "labels": {SWEEP_LABEL: "s"}}
    resource["metadata"]["annotations"] = {SWEEP_ANNOTATION: json.dumps(values)}
    return resource


def test_sweep_makes_a_labelled_run_for_each_combination_with_one_config_map(plugin):
    Path("model.py").write_text("def build(num_classes, input_shape, **more): ...")
    sweeps = "--sweep=lr=1e-3, 0.1", "--sweep=recipe.modelArgs.widths=[1, 2],[3]"
    code, *runs = parse_documents(
        plugin("submit", "s", "--dry-run", "--code=model.py", "--label=a=b", *sweeps).out
    )
    assert [each["metadata"]["name"] for each in runs] == ["s-0", "s-1", "s-2", "s-3"]
    recipes = [each["spec"]["recipe"] for each in runs]
    assert [(each["optimizer"]["learningRate"], each["modelArgs"]["widths"]) for each in recipes] == [
        (0.001, [1, 2]),
        (0.001, [3]),
        (0.1, [1, 2]),
        (0.1, [3]),
    ]
    assert {each["code"]["configMapName"] for each in recipes} == {code["metadata"]["name"]}
    assert all(each["metadata"]["labels"] == {"a": "b", SWEEP_LABEL: "s"} for each in runs)


@pytest.mark.parametrize(
    ("sweep", "command", "first", "second"),
    [
        ("--lr=1e-3,0.10", "--lr 5 -x", "--lr 1e-3 -x", "--lr 0.10 -x"),
        ("lr=1,-2", "--lr=5", "--lr=1", "--lr=-2"),
        ("--shift=1,2", "--shift -5", "--shift 1", "--shift 2"),
        ("optim.lr=1,2", "optim.lr=5", "optim.lr=1", "optim.lr=2"),
        ("--depth=08,no", "", "--depth 08", "--depth no"),
        ('--sizes="1,2",3', "", "--sizes 1,2", "--sizes 3"),
        ("--amp=true,false", "", "--amp", ""),
        ("--amp=true,false", "--amp --lr 1", "--amp --lr 1", "--lr 1"),
        ("--amp=true,false", "--amp data/", "--amp data/", "data/"),
        ("--amp=true,false", "--amp false x", "--amp true x", "--amp false x"),
        ("--amp=True,False", "--amp=True", "--amp=True", "--amp=False"),
        ("--workers=1,2", "--workers 8", "--workers 1", "--workers 2"),
        ("script.command.2=7,8", "x", "7", "8"),
    ],
)
def test_scripts_argument_is_replaced_or_added_as_typed(plugin, sweep, command, first, second):
    made = specs(plugin, "--image=own", "--sweep", sweep, "--", "python", "a.py", *command.split())
    assert [" ".join(each["script"]["command"][2:]) for each in made] == [first, second]


def test_field_wins_over_a_scripts_argument_of_that_name(plugin):
    made = specs(plugin, "--image=own", "--sweep=workers=1,2", "--", "python", "a.py", "--workers=8")
    assert [(each["workers"], each["script"]["command"][2]) for each in made] == [
        (1, "--workers=8"),
        (2, "--workers=8"),
    ]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--sweep=lr"], "is not PATH=A,B"),
        (["--sweep=lr=1,"], "has an empty value"),
        (["--sweep=lr="], "has an empty value"),
        (["--sweep=lr=1,1"], "twice"),
        (["--sweep=lr=1", "--sweep=lr=2"], "names lr twice"),
        (["--sweep=recipe.epoch=1,2"], "did you mean spec.recipe.epochs?"),
        (["--sweep=workers=1,0"], "spec.workers is 0"),
        (["--sweep=storage.claimName=a,b"], "share their storage"),
        ([f"--sweep={each}=1,2,3,4,5,6,7" for each in ("seed", "lr", "epochs")], "may have 256"),
        (["--image=own", "--sweep=depth=1,2", "--", "python", "a.py"], "sweep --depth"),
        (["--image=own", "--sweep=--lr=1,2", "--", "sh", "-ec", "python a.py --lr 3"], "without sh -c"),
        (["--sweep=lr=1,2", "--sweep=recipe.optimizer.learningRate=3"], "would be the same"),
        (["--label=a b=c"], "cannot name a label"),
        (["--label=a=b/c"], "the label a cannot be"),
        (["--label=a"], "--label a is not KEY=VALUE"),
    ],
)
def test_bad_sweep_gets_one_line_and_creates_nothing(plugin, cluster, arguments, words):
    (line,) = plugin("submit", "s", *arguments, code=1).err.splitlines()
    assert words in line
    assert cluster.calls == []


def test_sweep_that_cannot_be_created_whole_is_taken_back(plugin, cluster):
    answers = iter([member(0, {}), ClusterError("Error from server (Forbidden): exceeded quota")])
    cluster.answers = {"get": {"items": []}, "create": lambda _: next(answers), "delete": ""}
    assert "exceeded quota" in plugin("submit", "s", "--claim=c", "--sweep=seed=1,2", code=1).err
    assert cluster.calls[-1].line.endswith("-- s-0")
    cluster.answers["get"] = {"items": [member(7, {})]}
    assert "s-7 exists already" in plugin("submit", "s", "--sweep=seed=1,2", code=1).err


@pytest.fixture
def finished(cluster):
    members = [
        member(0, {"--lr": 0.1}, validationAccuracy=0.8, testLoss=0.1, metrics={"bleu": 3}),
        member(10, {"--lr": 1}, "Failed"),
        member(2, {"--lr": 0.01}, validationAccuracy=0.9, testLoss=0.2, metrics={"bleu": 2}),
    ]
    kind = "get mnisttrainings.training.mnist.dev --output=json"
    cluster.answers = {f"{kind} --ignore-not-found": "", kind: {"items": members}}
    return members


@pytest.mark.parametrize(
    ("flags", "order"),
    [
        ([], "0 2 10"),
        (["--sort-by=validationAccuracy"], "2 0 10"),
        (["--sort-by=VALIDATION", "--reverse"], "0 2 10"),
        (["--sort-by=test-loss"], "0 2 10"),
        (["--sort-by=bleu"], "2 0 10"),
        (["--sort-by=lr", "--reverse"], "10 0 2"),
    ],
)
def test_compare_takes_a_sweep_and_puts_the_best_first(plugin, finished, flags, order):
    header, *rows = map(str.split, plugin("compare", "s", *flags).out.splitlines())
    assert (header[:3], " ".join(row[0][2:] for row in rows)) == (["NAME", "--lr", "PHASE"], order)


def test_best_run_is_chosen_only_where_the_direction_is_known(finished, capsys):
    sweep = Client().get_sweep("s").wait()
    assert "Warning: s-10 failed (Exception): broken" in capsys.readouterr().err
    assert [sweep.best().name, sweep.best("test_loss").name, sweep.best("bleu", highest=True).name] == [
        "s-2",
        "s-0",
        "s-0",
    ]
    assert (
        sweep.results()[1].items()
        >= {"name": "s-2", "--lr": 0.01, "validation_accuracy": 0.9, "bleu": 2}.items()
    )
    for by, words in (
        ("bleu", "pass highest="),
        ("acuracy", "did you mean accuracy"),
        ("macro_f1", "has a macro_f1"),
    ):
        with pytest.raises(MnistError, match=words):
            sweep.best(by)
    with pytest.raises(RunFailedError, match=r"s-10 failed \(Exception\): broken"):
        sweep.runs[2].wait()


def test_wait_outlasts_any_outage_but_not_its_timeout(cluster, clock):
    def listing(_):
        done = {"items": [run(phase="Succeeded")], "metadata": {"resourceVersion": "1"}}
        return ClusterError("connection refused") if clock.now < 2000 else done

    cluster.answers = {"get": run(), "get --raw": listing}
    with pytest.raises(WaitTimeoutError, match="demo did not end in 30 s"):
        Client().get("demo").wait(30)
    assert clock.now < 1033
    assert Client().get("demo").wait().status.phase == "Succeeded"


def test_options_take_a_notebooks_values_and_leave_the_client_as_it_was(tmp_path):
    client, spec = Client(), {"recipe": {"modelArgs": {"channels": (8, np.int64(16))}}}
    first, _ = client.manifests("a", {"lr": np.logspace(-2, -1, 2)}, spec=spec, epochs=np.int64(2), seed=None)
    recipe = {"modelArgs": {"channels": [8, 16]}, "epochs": 2, "optimizer": {"learningRate": 0.01}}
    assert json.loads(json.dumps(first["spec"])) == {"recipe": recipe}
    (file := tmp_path / "run.json").write_text(json.dumps(run()))
    assert client.manifests(file=file)[0]["metadata"]["namespace"] == "team"
    assert "namespace" not in client.manifests()[0]["metadata"]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"epoch": 2}, "did you mean epochs?"),
        ({"spec": {"worker": 2}}, "did you mean spec.workers?"),
        ({"spec": [1]}, "spec should be a dict"),
        ({"command": "python train.py"}, "give a list of its words"),
        ({"lr": object()}, "cannot go into a run"),
        ({"grid": {"--sizes": [[1, 2]]}, "command": ["train"]}, "is one word"),
        ({"grid": {"lr": 0.1}}, "needs a list of values"),
    ],
)
def test_bad_option_is_an_error_with_the_fix(options, words):
    with pytest.raises(MnistError, match=words):
        Client().manifests(**options)


@pytest.mark.parametrize(
    ("flag", "own", "storage", "location"),
    [
        ("--set=workers=1", {"claimTemplate": {}}, {"claimName": "its"}, "team/demo-u"),
        ("--set=storage.claimTemplate={}", {"claimTemplate": {}}, {"claimName": "its"}, "team/demo-u"),
        ("--set=workers=1", {"s3": {"url": "s3://a/b"}}, {"s3": {"url": "s3://a/b"}}, "team/demo-u"),
        (
            "--set=storage.s3.url=s3://c",
            {"s3": {"url": "s3://a/b"}},
            {"s3": {"url": "s3://c"}},
            "s3://a/b/team/demo-u",
        ),
    ],
)
def test_init_from_finds_a_runs_storage_and_its_model(plugin, cluster, flag, own, storage, location):
    place = {"folder": "team/demo-u"} | ({} if "s3" in own else {"claimName": "its"})
    spec = {"storage": own, "recipe": {"model": "lenet", "epochs": 9}}
    cluster.answers["get"] = run(spec=spec, storage=place, result=result(), startTime="2026-01-01T00:00:00Z")
    (made,) = specs(plugin, "--init-from=demo", flag)
    assert (made["storage"], made["recipe"]) == (storage, {"model": "lenet", "initFrom": location})
    assert "leave out this run's" in plugin("submit", "--init-from=demo", "--claim=other", code=1).err


def test_each_run_of_a_sweep_is_what_its_values_say():
    def made(grid, **options):
        return [each["spec"] for each in Client().manifests("s", grid, **options)]

    assert [each["recipe"]["optimizer"]["name"] for each in made({"momentum": [0, 0.9]})] == ["sgd", "sgd"]
    assert [each["recipe"] for each in made({"max_steps": [None, 9]}, max_steps=5)] == [{}, {"maxSteps": 9}]
    scripts = made({"-m": [None, 1]}, command=["python", "-m", "train", "-m", "5"])
    assert [each["script"]["command"][1:] for each in scripts] == [
        ["-m", "train"],
        ["-m", "train", "-m", "1"],
    ]


def test_copy_of_a_run_is_neither_of_its_sweep_nor_applied(plugin):
    exported = member(0, {"lr": 0.1})
    exported["metadata"]["annotations"]["kubectl.kubernetes.io/last-applied-configuration"] = "{}"
    Path("old.json").write_text(json.dumps(exported))
    (copy,) = Client().manifests("new", file="old.json")
    assert (copy["metadata"]["labels"], copy["metadata"]["annotations"]) == ({}, {})


def test_deletion_spares_a_namesake_and_a_claim_that_another_run_mounts(cluster):
    own = run(
        storage={"folder": "team/demo-u", "claimName": "its"}, defaults={"image": "i"}, phase="Suspended"
    )
    other = member(1, {}) | {
        "spec": {"podTemplate": {"volumes": [{"persistentVolumeClaim": {"claimName": "its"}}]}}
    }
    claim = {
        "metadata": {"labels": {UID_LABEL: "u"}},
        "status": {"phase": "Pending"},
        "spec": {"resources": {"requests": {"storage": "1Gi"}}},
    }
    listing = "get mnisttrainings.training.mnist.dev --output=json"
    cluster.answers = {
        f"{listing} --ignore": own,
        listing: {"items": [own]},
        "get persistentvolumeclaim": claim,
    }
    assert [each.kind for each in Client().deletion("demo", files=True).items] == ["run", "claim"]
    cluster.answers[listing] = {"items": [own, other]}
    deletion = Client().deletion(Client().get("demo"), files=True)
    assert [each.kind for each in deletion.items] == ["run"]
    cluster.answers[listing] = {"items": [own | {"metadata": own["metadata"] | {"uid": "new"}}]}
    with pytest.raises(MnistError, match="deleted meanwhile"):
        deletion.delete()
