"""A run on a GPU that is killed ends with the weights of one that is not."""

import re

import pytest

from tests.gpu.workers import SCRIPTS, pair
from tests.local.processes import script
from tests.soak.scripts import try_script

LOOPS = {
    **dict.fromkeys(["fp16", "large", "default_device", "tensor_parallel"], 2),
    **dict.fromkeys(["fsdp1", "fsdp1_original", "fsdp2", "fsdp2_offloaded"], 2),
    **dict.fromkeys(["compiled", "captured", "own_stream"], 1),
}
FRAMEWORKS = {
    "trainer": "fp16 lora fsdp1 fsdp2 zero2 zero3",
    "lightning": "fp16 fsdp1 fsdp2 zero2 zero3",
    "accelerate": "fp16 fsdp1 fsdp2 zero1",
    "deepspeed": "0-fp16 0-bf16 1-bf16 2-fp16 3-fp16",
}
REHEARSED = {"fp16", "large", "default_device", "tensor_parallel", "fsdp2", "captured"}
REHEARSED |= {"trainer-fp16", "lightning-fp16", "accelerate-fp16"}


def start(trainers, gpu, file, kind, **options):
    spec = script(SCRIPTS / file, "cuda" if gpu else "cpu", kind, checkpoint={"everySteps": 7})
    return pair(trainers, spec, gpu, **options)


def weights(workers):
    workers[0].completes()
    return [each.says(r"rank \d ends with (\w+)")[1] for each in workers]


def assert_kill_changes_nothing(trainers, gpu, *words, **options):
    calm = start(trainers, gpu, *words, root="calm", **options)
    killed = start(trainers, gpu, *words, restarts=1, FATAL_CALL=18, **options)
    expected, result = weights(calm), killed[0].completes()
    assert (weights(killed), result.resumed_from_step > 0) == (expected, True), result.resume
    assert result.resume.verdict in ("Exact", "Unchecked"), result.resume


@pytest.mark.parametrize("kind", LOOPS)
def test_own_loop(trainers, gpu, kind, request):
    if kind not in REHEARSED:
        request.getfixturevalue("only_on_gpu")
    assert_kill_changes_nothing(trainers, gpu, "loops.py", kind, workers=LOOPS[kind])


@pytest.mark.parametrize(
    "kind", [f"{name}-{each}" for name, own in FRAMEWORKS.items() for each in own.split()]
)
def test_framework(trainers, gpu, kind, request):
    if kind not in REHEARSED:
        request.getfixturevalue("only_on_gpu")
    words = "frameworks.py", kind if gpu else kind.replace("fp16", "plain")
    assert_kill_changes_nothing(trainers, gpu, *words)


@pytest.mark.parametrize(("kind", "verdicts"), [("unordered", "Exact|Rounding"), ("forgetful", "Differs")])
def test_rounding_is_told_from_state_that_was_lost(trainers, gpu, kind, verdicts):
    resume = start(trainers, gpu, "loops.py", kind, restarts=1, FATAL_CALL=18)[0].completes().resume
    assert re.fullmatch(verdicts, resume.verdict), resume


@pytest.mark.parametrize("seed", range(12))
def test_drawn_script(tmp_path, device, seed):
    try_script(seed, tmp_path, device=device)
