"""However a script's loops are written, a stop or a kill at any point changes nothing."""

import pytest

from tests.local.disturbed import assert_resumes_exactly

pytestmark = pytest.mark.patient

# The faults, and the steps that the script takes.
SHAPES = {
    "over_several_epochs": (["stop 2", "kill 4", "raise 7", "kill end"], 10),
    "with_evaluations": (["kill evaluation step 2", "kill evaluation 0", "stop evaluation 1", "kill 9"], 12),
    "skipping": (["stop 2", "kill 5"], 8),
    "two_loops": (["kill 2", "kill evaluation between", "stop 6", "kill 13"], 16),
    "once_for_each_epoch": (["stop 5", "kill evaluation 1", "kill 10"], 12),
    "broken_off": (["kill 3", "kill end"], 6),
    "early_stopping": (["kill 4", "kill evaluation 1", "kill end"], 9),
    "enumerated": (["stop 2", "kill 6"], 12),
    "enumerated_in_epochs": (["stop 5", "kill 10"], 12),
    "enumerated_through_a_class": (["kill 5"], 8),
    "within_an_enumerated_sweep": (["kill 2", "kill 10"], 12),
    "sliced": (["stop 2", "kill 6"], 10),
    "named_bar": (["kill 3", "kill 8"], 10),
    "taken_with_next": (["stop 2", "kill 6"], 10),
}
UNEVEN = {
    "join_around_steps": ["kill 2", "stop 5"],
    "join_around_epochs": ["kill 2", "stop 5"],
    "join_in_each_epoch": ["kill 3", "stop 5"],
    "join_around_each_loop": ["kill 3", "stop 5"],
    "uneven_epochs_until_max_steps": ["kill 3", "stop 5"],
}


@pytest.mark.parametrize("shape", SHAPES)
def test_loop_is_resumed(run_function, tmp_path, shape):
    faults, steps = SHAPES[shape]
    calm, _ = assert_resumes_exactly(run_function, tmp_path, f"shapes.{shape}", faults)
    assert len(calm.batches()) == steps


@pytest.mark.parametrize("shape", UNEVEN)
def test_ranks_with_uneven_data_are_resumed(run_function, tmp_path, shape):
    assert_resumes_exactly(run_function, tmp_path, f"shapes.{shape}", UNEVEN[shape], ranks=2)


def test_loop_that_had_ended_yields_nothing_though_its_checkpoints_are_pruned(run_function, tmp_path):
    flags = ["--set", "checkpoint.keep=1"]
    calm, disturbed = assert_resumes_exactly(
        run_function, tmp_path, "shapes.two_loops", ["kill 13"], flags=flags
    )
    assert disturbed.said("first") == [0, 1, 2, 3]
    assert disturbed.said("between") == 2 * calm.said("between")


def test_break_leaves_a_checkpoint(run_function, tmp_path):
    _, disturbed = assert_resumes_exactly(run_function, tmp_path, "shapes.broken_off", ["kill end"])
    assert disturbed.resumes == [6]


@pytest.mark.parametrize("shape", ["handler_before_the_loop", "handler_in_the_loop", "handler_with_a_flag"])
def test_scripts_own_sigterm_handler_runs_at_a_stop(run_function, tmp_path, shape):
    calm, disturbed = assert_resumes_exactly(run_function, tmp_path, f"shapes.{shape}", ["stop 5"])
    assert (len(calm.said("handled")), len(disturbed.said("handled"))) == (0, 1)


def test_zip_around_a_loop_is_named_as_a_risk(run_function, tmp_path):
    assert (
        "the zip() around the loop starts anew"
        in run_function(tmp_path, "shapes.zipped", faults=["kill 6"]).log
    )


def test_loop_within_a_loop_is_refused(run_function, tmp_path):
    run = run_function(tmp_path, "shapes.nested")
    assert run.codes != [0]
    assert "loops must follow one another" in run.log
