"""spec.tracking, against a real MLflow server."""

import json
import signal
import ssl
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from mnist_api.credentials import MASK
from mnist_api.tracking import Mlflow
from mnist_store import open_folder, read_history
from mnist_supervisor.tracking.mlflow import MlflowError, Server
from tests.local import marked
from tests.local.processes import TRAIN, files_in, script, toy, until
from tests.mlflow_server import MlflowServer, pairs


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    server = MlflowServer("127.0.0.1", tmp_path_factory.mktemp("mlflow"))
    yield server
    server.stop()


@pytest.fixture
def tracking(server, request, monkeypatch):
    server.start()
    for name, value in (server.login | {"no_proxy": "127.0.0.1"}).items():
        monkeypatch.setenv(name, value)
    return {"mlflow": {"uri": server.uri, "experiment": f"{request.node.name} 'ü'"}}


def runs(server, tracking):
    return server.runs(tracking["mlflow"]["experiment"])


def test_run_that_is_killed_while_the_server_is_away_is_one_run_with_every_step_once(
    trainers, server, tracking
):
    spec = toy(1500, workers=2, tracking=tracking, checkpoint={"everySteps": 100})
    first = trainers.pods(spec, PACE=0.02)
    (run,) = until(lambda: [each for each in runs(server, tracking) if pairs(each, "metrics")], "a first row")
    assert run["info"]["status"] == "RUNNING"

    server.stop()
    behind = first[0].reaches(lambda beat: beat.tracking.error, "word of the outage")
    assert "cannot reach MLflow" in behind.tracking.error
    first[0].passes_step(behind.progress.step + 130)
    trainers.kill_all()

    second = trainers.pods(spec, attempt=1, PACE=0.1)
    second[0].reaches(lambda beat: beat.first_step_time and beat.tracking.error, "a step without the server")
    server.start()
    second[0].reaches(lambda beat: not beat.tracking.error, "the server's return")
    # Now it has steps that no checkpoint has, and that are done again.
    until(lambda: server.history(run, "loss")[-1][0] % 100, "a row past the checkpoint")
    trainers.kill_all()

    (trainers.folder / "hurry").touch()
    third = trainers.pods(spec, attempt=2)
    result = third[0].completes()
    (run,) = runs(server, tracking)
    rows = read_history(open_folder(str(trainers.pod_folder)))
    assert server.history(run, "loss") == [(row.step, row.loss) for row in rows]
    assert [row.step for row in rows] == list(range(1, 1501))
    assert server.history(run, "accuracy") == [(row.step, row.accuracy) for row in rows if row.accuracy]
    assert server.history(run, "result.accuracy") == [(1500, result.accuracy)]
    assert (run["info"]["status"], run["info"]["run_name"]) == ("FINISHED", "run")
    assert (
        pairs(run, "params").items()
        >= {"model": "toys:Toy", "optimizer.name": "adamw", "workers": "2"}.items()
    )
    assert (third[0].report.tracking.run_id, third[0].report.tracking.error) == (run["info"]["run_id"], None)


def test_script_is_one_run_over_a_restart_in_place_and_a_second_start(trainers, server, tracking):
    spec = script("resumable.py", "ddp", "--rate", "0.5", "--quick", workers=2, tracking=tracking)
    flags = "--output=out", "--max-restarts=1", "--checkpoint-every-steps=5", "--label=team=vision"
    first = trainers.local(spec, *flags, PACE=0.2)
    first.passes_step(7)
    first.ranks()[1].kill()
    first.steps_in_round(1)
    first.process.send_signal(signal.SIGTERM)
    first.ends("Interrupted", 143)
    assert runs(server, tracking)[0]["info"]["status"] == "KILLED"

    trainers.local(spec, *flags).completes()
    (run,) = runs(server, tracking)
    assert [step for step, _ in server.history(run, "loss")] == list(range(1, 49))
    assert [step for step, _ in server.history(run, "rate _now_")] == [12, 24, 36, 48]
    assert pairs(run, "params").items() >= {"args.rate": "0.5", "args.quick": "true"}.items()
    assert (pairs(run, "tags")["team"], run["info"]["status"]) == ("vision", "FINISHED")


def test_run_ends_while_the_server_hangs_and_the_rest_is_sent_later(trainers, server, tracking):
    with server.frozen():
        trainer = trainers.local(toy(50, tracking=tracking), "--output=out")
        trainer.completes()
    assert "`mnist-train track out` sends the rest" in trainer.report.tracking.error
    for _ in range(2):
        page = subprocess.check_output([*TRAIN, "track", "out"], cwd=trainers.folder, text=True)
    (run,) = runs(server, tracking)
    assert page.strip().endswith(run["info"]["run_id"])
    assert [step for step, _ in server.history(run, "loss")] == list(range(1, 51))


def test_wrong_login_fails_only_the_tracking_and_no_storage_is_needed(trainers, server, tracking):
    (refused,) = trainers.pods(toy(5, tracking=tracking), root=None, MLFLOW_TRACKING_PASSWORD="wrong")
    refused.completes()
    assert "answered 401" in refused.report.tracking.error
    assert runs(server, tracking) == []
    trainers.pods(toy(5, tracking=tracking), root=None)[0].completes()
    assert len(server.history(runs(server, tracking)[0], "loss")) == 5


def test_secrets_of_the_command_variables_urls_and_project_are_in_no_output(trainers, server, tracking):
    folder = trainers.folder
    spec, mount, said = marked.submit(folder, tracking=tracking)
    cluster = marked.Cluster(spec)
    variables = cluster.variables() | {"MNIST_CODE_DIR": mount}
    (failing,) = trainers.pods(spec, restarts=1, **variables)
    failing.reaches(lambda beat: beat.progress and beat.progress.metrics, "the logged numbers")
    served = [failing.get(route)[1] for route in ("/metrics", "/progress")]
    (folder / "seen").touch()
    report = failing.ends("Exception", 1)
    status, events = cluster.end_pod(report)
    (folder / "mended").touch()
    (mended,) = trainers.pods(spec, attempt=1, **variables)
    result = mended.completes()

    assert (folder / "given").read_text().count(marked.MARK) == 5
    (run,) = runs(server, tracking)
    assert pairs(run, "params").items() >= {"args.hf-token": MASK, "args.max-tokens": "512"}.items()
    stored = {path.name: text.decode("latin-1") for path, text in files_in(trainers.pod_folder).items()}
    outputs = [failing.log, mended.log, *served, status, events, json.dumps(run), stored["manifest.yaml"]]
    outputs += [each.model_dump_json() for each in (report, result)]
    assert all(MASK in each for each in outputs)
    assert said.count("is left out") == 2
    assert [each for each in (*outputs, said, *stored.values()) if marked.MARK in each] == []


def test_deleted_experiment_is_explained(server, tracking):
    client = Server(Mlflow(**tracking["mlflow"]))
    server.delete_experiment(experiment := client.experiment())
    with pytest.raises(MlflowError, match=f"is deleted: restore it with .* --experiment-id {experiment}`"):
        client.experiment()


def test_run_goes_to_the_workspace_that_mlflows_variable_names(server, tracking, monkeypatch):
    monkeypatch.setenv("MLFLOW_WORKSPACE", "vision")
    client = Server(Mlflow(**tracking["mlflow"]))
    with pytest.raises(MlflowError, match="check MLFLOW_WORKSPACE, which is vision"):
        client.experiment()
    server.create_workspace("vision")
    run = client.run(client.experiment(), identity="a", name="a", began=0)
    assert (run.url.endswith("?workspace=vision"), runs(server, tracking)) == (True, [])


def test_mlflows_variables_for_tls_hold(tmp_path, monkeypatch):
    """MLflow's server has no TLS, so this stands in for the proxy before it."""

    class Proxy(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.end_headers()
            self.wfile.write(b'{"experiment": {"experiment_id": 7}}')

    def experiment(**variables):
        with monkeypatch.context() as patch:
            for name, value in variables.items():
                patch.setenv(f"MLFLOW_TRACKING_{name}", str(value))
            try:
                return Server(Mlflow(uri=f"https://127.0.0.1:{proxy.server_port}")).experiment()
            except MlflowError as error:
                return str(error)

    monkeypatch.setenv("no_proxy", "127.0.0.1")
    pem = tmp_path / "both.pem"
    request = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=it -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([*request.split(), "-keyout", pem, "-out", pem], check=True, capture_output=True)
    (tls := ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=pem)).load_cert_chain(pem)
    tls.verify_mode = ssl.CERT_REQUIRED
    with HTTPServer(("127.0.0.1", 0), Proxy) as proxy:
        proxy.socket = tls.wrap_socket(proxy.socket, server_side=True)
        threading.Thread(target=proxy.serve_forever, args=(0.02,), daemon=True).start()
        assert experiment(SERVER_CERT_PATH=pem, CLIENT_CERT_PATH=pem) == "7"
        assert experiment(INSECURE_TLS="True", CLIENT_CERT_PATH=pem) == "7"
        assert "set MLFLOW_TRACKING_SERVER_CERT_PATH" in experiment(INSECURE_TLS="false")
        assert "cannot reach" in experiment(SERVER_CERT_PATH=pem)
        assert "cannot load MLFLOW_TRACKING_CLIENT_CERT_PATH" in experiment(CLIENT_CERT_PATH=tmp_path / "no")
        assert "remove one" in experiment(INSECURE_TLS=1, SERVER_CERT_PATH=pem)
        proxy.shutdown()
