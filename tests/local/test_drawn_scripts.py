"""A quick draw of the scripts that `make soak` builds from parts, each run by the real command."""

import pytest

from tests.soak.scripts import try_script


# Between them: plain, FSDP2 and DDP, each scope, two loops, a stream, workers, kills and a stop.
@pytest.mark.parametrize("seed", [12, 24, 44])
def test_drawn_script_ends_as_if_undisturbed(tmp_path, seed):
    try_script(seed, tmp_path)
