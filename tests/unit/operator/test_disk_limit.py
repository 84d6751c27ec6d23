"""What a pod is told about the room in its /tmp."""

import pytest

from tests.unit.operator.test_manifests import pod_spec

FROM_THE_KUBELET = {"valueFrom": {"resourceFieldRef": {"resource": "limits.ephemeral-storage"}}}


@pytest.mark.parametrize(
    ("size_limit", "limits", "told"),
    [
        ("2Gi", {}, {"value": str(2 << 30)}),
        ("2Gi", {"ephemeral-storage": "500M"}, {"value": "500000000"}),
        (1000, {"ephemeral-storage": "1Gi"}, {"value": "1000"}),
        (None, {"ephemeral-storage": "1Gi"}, FROM_THE_KUBELET),
        ("0", {}, FROM_THE_KUBELET),
        ("much", {}, FROM_THE_KUBELET),
    ],
)
def test_pod_knows_the_lower_of_its_two_limits(size_limit, limits, told):
    template = {"spec": {"volumes": [{"name": "tmp", "emptyDir": {"sizeLimit": size_limit}}]}}
    pod = pod_spec({"podTemplate": template, "resources": {"limits": limits}})
    [variable] = [each for each in pod["containers"][0]["env"] if each["name"] == "MNIST_DISK_LIMIT"]
    assert variable == {"name": "MNIST_DISK_LIMIT", **told}
