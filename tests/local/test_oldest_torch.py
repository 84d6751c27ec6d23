"""`steps()` saves and resumes under the oldest Python and torch that a script may use."""

from tests.local.processes import SCRIPTS
from tests.local.test_steps import weights
from tests.programs import oldest_python


def test_stopped_script_ends_with_the_same_weights(trainers):
    spec = {"script": {"command": [oldest_python(), str(SCRIPTS / "resumable.py"), "ddp"]}, "workers": 3}
    trainers.local(spec, "--output", "calm").completes()
    first = trainers.local(spec, "--output", "out", PACE=0.2)
    first.passes_step(10)
    first.process.terminate()
    step = first.ends("Interrupted", 143).checkpoint.step

    result = trainers.local(spec, "--output", "out").completes()
    assert 10 <= step == result.resumed_from_step < result.steps
    for rank in range(3):
        assert weights(trainers.folder / "out", rank) == weights(trainers.folder / "calm", rank)
