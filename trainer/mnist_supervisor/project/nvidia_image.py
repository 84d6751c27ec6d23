"""CUDA's forward compatibility, by which an image of NVIDIA's runs on an older driver.

The image sets it up in a script that its entry point and its shells read, and a pod starts neither.
"""

import logging
import os
import subprocess
from pathlib import Path

log = logging.getLogger(__name__)
_LIBRARIES = "LD_LIBRARY_PATH"
_SECONDS = 20
_WORKS = "CUDA Driver OK"


def library_path(root: Path = Path("/")) -> str | None:
    """The LD_LIBRARY_PATH that the ranks need, or None in any other image."""
    if not (script := root / "etc/shinit_v2").is_file():
        return None
    read = f'. "$0" >/dev/null 2>&1; printf %s "${_LIBRARIES}"'
    path = _output(["/bin/sh", "-c", read, str(script)]) or os.environ.get(_LIBRARIES, "")
    # Some releases only link lib to lib.real, which fails on a read-only root. So repeat their check.
    compat = Path(os.environ.get("_CUDA_COMPAT_PATH") or root / "usr/local/cuda/compat")
    real, check = compat / "lib.real", root / "usr/local/bin/cudaCheck"
    is_unused = real.is_dir() and not (compat / "lib").exists() and str(real) not in path.split(":")
    with_real = ":".join(filter(None, [str(real), path]))
    if is_unused and check.exists() and _WORKS in _output([str(check)], {_LIBRARIES: with_real}):
        return with_real
    return path or None


def set_up_forward_compatibility() -> None:
    if (path := library_path()) and path != os.environ.get(_LIBRARIES):
        log.info("as NVIDIA's entry point would, setting %s=%s", _LIBRARIES, path)
        os.environ[_LIBRARIES] = path


def _output(command: list[str], variables: dict[str, str] | None = None) -> str:
    environment = os.environ | (variables or {})
    try:
        done = subprocess.run(
            command, env=environment, stdin=subprocess.DEVNULL, capture_output=True, timeout=_SECONDS
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        log.warning("going on with the node's own CUDA driver, as the image's check failed: %s", error)
        return ""
    return os.fsdecode(done.stdout)
