"""What the client asks of a storage, from a pod or on this machine. It prints each answer as JSON."""

import argparse
import json
import re
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor

from mnist_api.export import UID_PATTERN, UPLOAD_PATTERN
from mnist_api.failure import TrainingError, invalid_config
from mnist_api.model import Json
from mnist_api.names import LOGS_FOLDER
from mnist_store import open_folder, read_history, read_log, read_manifest_text, resolve
from mnist_store.logs import LOG_NAME
from mnist_store.volume import VolumeFolder

_RUN = rf"[a-z0-9][-a-z0-9]*/[a-z0-9][-a-z0-9.]*-{UID_PATTERN}"
_OURS = re.compile(rf"({_RUN}|{UPLOAD_PATTERN})(?=/|$)")


def history(root: str, folder: str) -> list[dict[str, float]]:
    return [row.flat() for row in read_history(open_folder(resolve(root, folder)))]


def logs(root: str, folder: str) -> dict[int, str]:
    """By worker."""
    run = open_folder(resolve(root, folder))
    names = filter(LOG_NAME.fullmatch, run.names(LOGS_FOLDER))
    workers = {int(name.split("/")[1].removeprefix("worker-")) for name in names}
    return {worker: read_log(run, worker) for worker in sorted(workers)}


def contents(root: str) -> Json:
    """The runs' folders with the uploads that each names, the uploads with their number of files,
    and the number of files that are neither.
    """
    runs: dict[str, list[str]] = {}
    uploads: dict[str, int] = {}
    others = 0
    for name in _all_names(root):
        if not (match := _OURS.match(name)):
            others += 1
        elif re.fullmatch(UPLOAD_PATTERN, path := match[0]):
            uploads[path] = uploads.get(path, 0) + 1
        elif path not in runs:
            manifest = read_manifest_text(open_folder(resolve(root, path))) or ""
            runs[path] = re.findall(UPLOAD_PATTERN, manifest)
    return {"runs": runs, "uploads": uploads, "others": others}


def remove(root: str, *paths: str) -> None:
    if strays := [path for path in paths if not _OURS.fullmatch(path)]:
        raise invalid_config(f"{strays[0]} is neither a run's folder nor an upload: remove it yourself")
    storage = open_folder(root)
    for path in paths:
        if path.endswith(".tar.gz"):
            storage.delete(path)
            continue
        if isinstance(storage, VolumeFolder):  # with the links and empty folders that a script may have left
            shutil.rmtree(storage.path / path, ignore_errors=True)
        with ThreadPoolExecutor(16) as pool:
            list(pool.map(storage.delete, storage.names(path)))


def _all_names(root: str) -> list[str]:
    storage = open_folder(root)
    if not isinstance(storage, VolumeFolder):
        return storage.names("")
    tops = [each for each in storage.path.iterdir() if each.name != "lost+found"]  # which only root may read
    return [name for top in tops for name in (storage.names(top.name) if top.is_dir() else [top.name])]


def main() -> None:
    verbs = {each.__name__: each for each in (history, logs, contents, remove)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--root", required=True, help="the storage: a mounted path or an s3:// URL")
    parser.add_argument("verb", choices=verbs)
    parser.add_argument("paths", nargs="*", help="within the storage")
    flags = parser.parse_args()
    try:
        json.dump(verbs[flags.verb](flags.root, *flags.paths), sys.stdout)
    except TrainingError as error:
        sys.exit(error.message)


if __name__ == "__main__":
    main()
