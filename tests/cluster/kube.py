"""kubectl, and runs that are watched as a user would watch them."""

import json
import os
import subprocess
import threading
import time
from pathlib import Path

import pytest
from ruamel.yaml import YAML

from mnist_api.names import API_VERSION, ATTEMPT_LABEL, KIND, SPARE_LABEL, UID_LABEL
from mnist_store import open_folder

ROOT = Path(__file__).resolve().parents[2]
DRIVER = {"1": "native", "kind": "kind"}.get(os.environ.get("MNIST_TEST_CLUSTER"))
SYSTEM = "mnist-system"
PATIENCE = 240  # for what has no promised time


def kubectl(*args, given=None, check=True):
    text = given if given is None or isinstance(given, str) else json.dumps(given)
    done = subprocess.run(["kubectl", *map(str, args)], input=text, capture_output=True, text=True)
    assert not check or done.returncode == 0, f"kubectl {' '.join(map(str, args))}: {done.stderr}"
    return done


def get(*args):
    return json.loads(kubectl("get", "-o", "json", *args).stdout)


def needs_native():
    """For whatever reaches behind Kubernetes, to the nodes' processes, network or disks."""
    if DRIVER != "native":
        pytest.skip("it reaches behind Kubernetes, which needs the native driver")


def until(condition, what, seconds=PATIENCE, every=0.6):
    """The first true value of `condition`."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"no {what} within {seconds} s"
        time.sleep(every)
    return value


def ungate(pod, node=None):
    """Lets the scheduler place the pod, on that node if one is given."""
    spec = {"schedulingGates": None} | ({"nodeSelector": {"kubernetes.io/hostname": node}} if node else {})
    where = "--namespace", pod["metadata"]["namespace"], pod["metadata"]["name"]
    done = kubectl("patch", "pod", *where, "--type=merge", "-p", json.dumps({"spec": spec}), check=False)
    assert done.returncode == 0 or "NotFound" in done.stderr, done.stderr


def manifest(name, spec):
    return {"apiVersion": API_VERSION, "kind": KIND, "metadata": {"name": name}, "spec": spec}


def example(name):
    return YAML(typ="safe").load(ROOT / "examples" / name)


class Namespace:
    """Enforces the restricted Pod Security level, and records every version of every run in it."""

    def __init__(self, name):
        self.name = name
        labels = {"pod-security.kubernetes.io/enforce": "restricted"}
        body = {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name, "labels": labels}}
        kubectl("create", "-f", "-", given=body)
        self.versions = {}
        self.changed = threading.Condition()
        self._closed = False
        self._watch = None
        threading.Thread(target=self._record, daemon=True).start()

    def _record(self):
        path = f"/apis/{API_VERSION}/namespaces/{self.name}/mnisttrainings?watch=true&resourceVersion=0"
        while not self._closed:  # some tests restart the API server
            with subprocess.Popen(
                ["kubectl", "get", "--raw", path], stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
            ) as self._watch:
                for line in self._watch.stdout:
                    item = json.loads(line)["object"]
                    if "uid" in item["metadata"]:
                        with self.changed:
                            self.versions.setdefault(item["metadata"]["uid"], []).append((time.time(), item))
                            self.changed.notify_all()
            time.sleep(0.3)

    def stop_recording(self):
        self._closed = True
        self._watch.terminate()

    def close(self):
        self.stop_recording()
        # The runs first: a namespace takes its time, and their pods would go on training.
        self.kubectl("delete", "mnist", "--all", "--wait=false")
        kubectl("delete", "namespace", self.name, "--wait=false")

    def kubectl(self, *args, **options):
        return kubectl("--namespace", self.name, *args, **options)

    def get(self, *args):
        return get("--namespace", self.name, *args)

    def create(self, kind, name, *, api_version="v1", **fields):
        body = {"apiVersion": api_version, "kind": kind, "metadata": {"name": name}, **fields}
        self.kubectl("create", "-f", "-", given=body)

    def apply(self, resource):
        return Run(self, json.loads(self.kubectl("apply", "-o", "json", "-f", "-", given=resource).stdout))

    def run(self, name, spec):
        return self.apply(manifest(name, spec))


class Run:
    def __init__(self, namespace, resource):
        self.namespace = namespace
        self.name, self.uid = resource["metadata"]["name"], resource["metadata"]["uid"]
        self.selector = f"{UID_LABEL}={self.uid},!{SPARE_LABEL}"

    @property
    def history(self):
        """Each status so far, with the time that it was seen."""
        versions = self.namespace.versions.get(self.uid, [])
        return [(seen, each["status"]) for seen, each in list(versions) if "phase" in each.get("status", {})]

    @property
    def status(self):
        return self.history[-1][1] if self.history else {}

    def wait(self, condition, seconds=PATIENCE):
        """The first status from now on that meets `condition`. Gives up as soon as the run has ended."""
        start = max(0, len(self.history) - 1)

        def found():
            return next((status for _, status in self.history[start:] if condition(status)), None)

        with self.namespace.changed:
            self.namespace.changed.wait_for(lambda: found() or self.status.get("completionTime"), seconds)
        assert found(), f"{self.name} is not as expected:\n{json.dumps(self.status, indent=1)}\n{self.logs()}"
        return found()

    def reaches(self, seconds=PATIENCE, **fields):
        return self.wait(lambda status: fields.items() <= status.items(), seconds)

    def succeeds(self):
        return self.reaches(phase="Succeeded")

    def passes_step(self, step, attempt=0):
        return self.wait(
            lambda status: (
                (status["phase"], status["attempt"]) == ("Running", attempt)
                and status.get("progress", {}).get("step", -1) >= step
            )
        )

    def has_checkpoint(self):
        return self.wait(lambda status: status.get("checkpoint", {}).get("step"))["checkpoint"]["step"]

    def edit(self, **fields):
        self.namespace.kubectl(
            "patch", "mnist", self.name, "--type=merge", "-p", json.dumps({"spec": fields})
        )

    def delete(self):
        self.namespace.kubectl("delete", "mnist", self.name)

    def pods(self, attempt=None):
        """In the order of the workers."""
        selector = self.selector + ("" if attempt is None else f",{ATTEMPT_LABEL}={attempt}")
        pods = self.namespace.get("pods", "-l", selector)["items"]
        return sorted(pods, key=lambda pod: pod["spec"]["hostname"])

    def all_pods(self, count, attempt=0):
        return until(
            lambda: len(pods := self.pods(attempt)) == count and pods, f"{count} pods of {self.name}"
        )

    def holds_nothing(self):
        ended = ("Succeeded", "Failed")
        until(
            lambda: all(pod["status"]["phase"] in ended for pod in self.pods()), f"end of {self.name}'s pods"
        )

    def logs(self):
        return self.namespace.kubectl(
            "logs", "-l", self.selector, "--prefix", "--tail=200", check=False
        ).stdout

    def events(self):
        events = self.namespace.get("events", "--field-selector", f"involvedObject.uid={self.uid}")["items"]
        return sorted(events, key=lambda event: int(event["metadata"]["resourceVersion"]))

    @property
    def path(self):
        """The run's folder on the node's disk."""
        needs_native()
        storage = self.status["storage"]
        volume = self.namespace.get("pvc", storage["claimName"])["spec"]["volumeName"]
        return Path(get("pv", volume)["spec"]["hostPath"]["path"]) / storage["folder"]

    @property
    def folder(self):
        storage = self.wait(lambda status: "storage" in status)["storage"]
        return open_folder(storage.get("url") or str(self.path))
