"""Stand-ins for the ways in which releases of NVIDIA's images choose their own CUDA driver library."""

import pytest

from mnist_supervisor.project.nvidia_image import library_path

EXPORTS = 'echo noise; export LD_LIBRARY_PATH="$_CUDA_COMPAT_PATH/lib.real:$LD_LIBRARY_PATH"; return 0'
LINKS = 'ln -s lib.real "$_CUDA_COMPAT_PATH/lib"'
CANNOT_LINK = "ln -s lib.real /proc/read-only"


@pytest.mark.parametrize(
    ("script", "verdict", "is_added"),
    [
        pytest.param(EXPORTS, "CUDA Driver OK", True, id="the script sets the path"),
        pytest.param(LINKS, "CUDA Driver OK", False, id="its link is on the image's path"),
        pytest.param(CANNOT_LINK, "CUDA Driver OK", True, id="a read-only root"),
        pytest.param(
            CANNOT_LINK, "CUDA Driver UNAVAILABLE (cuInit(0) returned 803)", False, id="a new driver"
        ),
        pytest.param("exit 1", "", False, id="a broken script"),
    ],
)
def test_ranks_get_the_images_driver_library_where_it_works(tmp_path, monkeypatch, script, verdict, is_added):
    compat = tmp_path / "compat"
    for folder in (compat / "lib.real", tmp_path / "etc", tmp_path / "usr/local/bin"):
        folder.mkdir(parents=True)
    monkeypatch.setenv("_CUDA_COMPAT_PATH", str(compat))
    monkeypatch.setenv("LD_LIBRARY_PATH", own := f"{compat}/lib:/usr/local/nvidia/lib64")
    assert library_path(tmp_path) is None

    (tmp_path / "etc/shinit_v2").write_text(script)
    check = tmp_path / "usr/local/bin/cudaCheck"
    check.write_text(f'#!/bin/sh\ncase $LD_LIBRARY_PATH in {compat}/lib.real:*) echo "{verdict}";; esac')
    check.chmod(0o755)
    assert library_path(tmp_path) == (f"{compat}/lib.real:{own}" if is_added else own)
