"""What the first release let a program import from the plugin."""

import importlib

import pytest

RELEASED = {
    "check.blame": "failed",
    "check.finding": "Finding",
    "check.manifest": "Orders round_manifest",
    "check.pool": "find_pool survey",
    "check.rounds": "check_pool",
    "check.verdict": "Limits judge",
    "compare": "Entry compare",
    "dashboard": "Dashboard plain_line sparkline",
    "errors": "CommandError",
    "fetch.archive": "unpack",
    "fetch.destination": "staged",
    "fetch.reader": "reader reader_pod",
    "fetch.source": "Source locate",
    "fields": "assign flatten parse_assignment",
    "kubectl": "Kubectl KubectlError",
    "logs": "Line PodLog",
    "options": "pass_kubectl",
    "pods": "Pod",
    "runs": "RESOURCE Run get_run manifest versions",
    "submit.code": "Code",
    "submit.flags": "apply_flags field_options parse_labels",
    "submit.source": "from_file from_run",
    "text": "count printable say table tell warn",
    "watch": "follow",
}


@pytest.mark.parametrize(("module", "names"), RELEASED.items())
def test_name_still_imports(module, names):
    assert set(names.split()) <= set(dir(importlib.import_module(f"mnist_cli.{module}")))
