"""model-code.zip: the user's modules that a run imported, so that its model can be built elsewhere."""

import io
import logging
import re
import sys
import sysconfig
import zipfile
from pathlib import Path

log = logging.getLogger(__name__)
_MOST_BYTES = 16 << 20
_INSTALLED = r"/(site-|dist-|mnist-worker-[^/]+/)packages/"  # the last by recipe.requirements
_NOT_THE_USERS = re.compile(
    r"mnist_(api|runtime|store|supervisor|trainer)\b|__main__|__mp_main__|\w+customize"
)


def pack_model_code() -> bytes | None:
    files = dict(sorted(filter(None, map(_users_file, list(sys.modules.items())))))
    if sum(path.stat().st_size for path in files.values()) > _MOST_BYTES:
        log.warning(f"the model's modules are over {_MOST_BYTES >> 20} MiB, so the run's folder gets no copy")
        return None
    stream = io.BytesIO()
    with zipfile.ZipFile(stream, "w") as archive:
        # Without an entry for it, a folder with no __init__.py could not be imported from the archive.
        for folder in sorted({parent for name in files for parent in Path(name).parents[:-1]}):
            archive.writestr(zipfile.ZipInfo(f"{folder.as_posix()}/"), b"")
        for name, path in files.items():
            archive.writestr(zipfile.ZipInfo(name), path.read_bytes(), zipfile.ZIP_DEFLATED)
    return stream.getvalue() if files else None


def _users_file(loaded: tuple[str, object]) -> tuple[str, Path] | None:
    name, module = loaded
    file = getattr(module, "__dict__", {}).get("__file__")
    if not isinstance(file, str) or not file.endswith(".py") or _NOT_THE_USERS.match(name):
        return None
    path = Path(file)
    installed = re.search(_INSTALLED, file) or path.is_relative_to(sysconfig.get_path("stdlib"))
    if installed or not path.is_absolute() or not path.is_file():
        return None
    return name.replace(".", "/") + ("/__init__.py" if path.name == "__init__.py" else ".py"), path
