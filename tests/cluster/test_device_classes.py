"""GPUs through Dynamic Resource Allocation. The scheduler allocates them; with no driver, no pod starts."""

from tests.cluster.kube import kubectl, until
from tests.cluster.node import NODES
from tests.cluster.recipes import brief

API = "resource.k8s.io/v1"


def test_each_worker_is_allocated_its_gpus_from_the_class(namespace):
    name = f"{namespace.name}.example.com"
    spec = brief(workers=2, gpusPerWorker=2, gpuDeviceClass=name)
    run = namespace.run("claims", spec)
    assert "kubectl get deviceclasses" in run.reaches(reason="Unschedulable")["message"]
    try:
        for node in NODES[1:]:
            pool = {"name": node, "generation": 1, "resourceSliceCount": 1}
            devices = [{"name": f"gpu-{number}"} for number in range(3)]
            offer = {"driver": name, "nodeName": node, "pool": pool, "devices": devices}
            namespace.create("ResourceSlice", f"{node}-{name}", api_version=API, spec=offer)
        selector = {"cel": {"expression": f"device.driver == '{name}'"}}
        namespace.create("DeviceClass", name, api_version=API, spec={"selectors": [selector]})

        def allocated():
            claims = namespace.get("resourceclaims")["items"]
            found = [each["status"]["allocation"] for each in claims if "allocation" in each["status"]]
            return sorted(device["pool"] for each in found for device in each["devices"]["results"])

        until(lambda: [pod["spec"].get("nodeName") for pod in run.pods()].count(None) == 0, "nodes")
        assert sorted(pod["spec"]["nodeName"] for pod in run.pods()) == NODES[1:]
        assert allocated() == sorted(NODES[1:] * 2)
        assert name in run.reaches(reason="PodSetupFailed")["message"]

        late = namespace.run("late", spec | {"workers": 1})
        assert "lower workers or gpusPerWorker" in late.reaches(reason="Unschedulable")["message"]
    finally:
        slices = [f"resourceslice/{node}-{name}" for node in NODES[1:]]
        kubectl("delete", "--ignore-not-found", f"deviceclass/{name}", *slices)
