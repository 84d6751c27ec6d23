"""A script's worker in a pod. It needs no torch, so it runs beside any image, in a Python of its own."""

import argparse
from pathlib import Path

from mnist_supervisor.main import Invocation, Supervised, run_worker


def _make_worker(invocation: Invocation) -> Supervised:
    from mnist_api.failure import invalid_config
    from mnist_supervisor.config import in_pod, pod_config, read_assignment
    from mnist_supervisor.project.nvidia_image import set_up_forward_compatibility

    parser = argparse.ArgumentParser(prog="python -m mnist_supervisor", description=__doc__)
    parser.add_argument("--report", type=Path, metavar="FILE", help="where the report goes")
    parser.add_argument("--metrics-port", type=int, metavar="PORT", help="for /metrics and the probes")
    flags = parser.parse_args()
    invocation.report_file = flags.report or invocation.report_file
    if not in_pod() or (script := (assignment := read_assignment()).spec.script) is None:
        raise invalid_config("this runs only a script, and only in a pod: use mnist-train")
    if assignment.spec.gpus_per_worker:
        set_up_forward_compatibility()
    return invocation.supervise_command(pod_config(assignment, flags.metrics_port), script)


if __name__ == "__main__":
    run_worker(_make_worker)
