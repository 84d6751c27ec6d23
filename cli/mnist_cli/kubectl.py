"""The earlier names of what is in `mnist_client.cluster`."""

from mnist_client.cluster.connection import ClusterError as KubectlError
from mnist_client.cluster.connection import ClusterTimeoutError as KubectlTimeoutError
from mnist_client.cluster.kubectl import Kubectl

__all__ = ["Kubectl", "KubectlError", "KubectlTimeoutError"]
