"""All that the client asks of a storage, from a pod or on this machine.

| python -m … --root ROOT | does |
| --- | --- |
| mnist_store.commands | history, logs, contents, remove and remove_runs, which print their answer as JSON |
| mnist_store.export | Writes a run's files to standard output, for `fetch` |
| mnist_store.archives | put and get, for a project's archive |
| mnist_store.uploads | put, reuse and list, for a data set |

The client runs these in the run's own image, which may be of an earlier release. So their names and
arguments never change. The last three modules only call `main`.
"""

import argparse
import collections
import hashlib
import json
import re
import shutil
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from mnist_api.code import ARCHIVE_BYTES, ARCHIVES_FOLDER
from mnist_api.export import UID_PATTERN, UPLOAD_PATTERN
from mnist_api.failure import TrainingError, invalid_config
from mnist_api.model import Json
from mnist_api.names import LOGS_FOLDER
from mnist_api.ownership import Ownership
from mnist_store import open_folder, read_history, read_log, read_manifest_text, resolve
from mnist_store.folder import StorageError
from mnist_store.location import read_file
from mnist_store.logs import LOG_NAME
from mnist_store.own_files import ownership_of, remove_run
from mnist_store.packing import export
from mnist_store.upload_files import WRITERS, put_upload, reuse_files, stored_names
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
    and the number of files that are neither a run's nor an upload's.
    """
    runs: dict[str, list[str]] = {}
    owners: dict[str, Ownership] = {}
    uploads = collections.Counter[str]()
    others, storage = 0, open_folder(root)
    for name in _all_names(root):
        if not (match := _OURS.match(name)):
            others += 1
        elif re.fullmatch(UPLOAD_PATTERN, path := match[0]):
            uploads[path] += 1
        else:
            if path not in runs:
                folder = open_folder(resolve(root, path))
                runs[path] = re.findall(UPLOAD_PATTERN, read_manifest_text(folder) or "")
                if isinstance(storage, VolumeFolder):  # only a claim is ever deleted whole
                    owners[path] = ownership_of(folder)
            others += path in owners and not owners[path].owns(name[len(path) + 1 :], edited=True)
    return {"runs": runs, "uploads": uploads, "others": others}


def remove(root: str, *paths: str) -> list[str] | None:
    """Returns the user's files that stay in the runs' folders, if there are any."""
    if strays := [path for path in paths if not _OURS.fullmatch(path)]:
        raise invalid_config(f"{strays[0]} is neither a run's folder nor an upload: remove it yourself")
    storage = open_folder(root)
    uploads = [path for path in paths if re.fullmatch(UPLOAD_PATTERN, path)]
    for path in uploads:
        if path.endswith(".tar.gz"):
            storage.delete(path)
            continue
        if isinstance(storage, VolumeFolder):  # with the halves of files that a cut upload has left
            shutil.rmtree(storage.path / path, ignore_errors=True)
        with ThreadPoolExecutor(WRITERS) as pool:
            list(pool.map(storage.delete, storage.names(path)))
    return remove_runs(root, *(path for path in paths if path not in uploads)) or None


def remove_runs(root: str, *folders: str) -> list[str]:
    """Returns the user's files that stay in them."""
    return [f"{each}/{name}" for each in folders for name in remove_run(open_folder(resolve(root, each)))]


def _all_names(root: str) -> list[str]:
    storage = open_folder(root)
    if not isinstance(storage, VolumeFolder):
        return storage.names("")
    tops = [each for each in storage.path.iterdir() if each.name != "lost+found"]  # which only root may read
    return [name for top in tops for name in (storage.names(top.name) if top.is_dir() else [top.name])]


def find_folder(root: str, run: str) -> str:
    """The folder of NAMESPACE/NAME, whose uid is forgotten."""
    namespace, _, name = run.partition("/")
    pattern = re.compile(rf"{re.escape(namespace)}/{re.escape(name[:200])}-{UID_PATTERN}(?=/)")
    matches = filter(None, map(pattern.match, open_folder(root).names(namespace)))
    folders = sorted({match[0] for match in matches})
    if not folders:
        raise invalid_config(
            f"the storage holds no folder of {run}: check the name, and pass its --claim or --s3"
        )
    if len(folders) > 1:
        raise invalid_config(f"{len(folders)} runs were named {name}: pass --folder {' or '.join(folders)}")
    return folders[0]


def put_archive(root: str, digest: str) -> None:
    archive = sys.stdin.buffer.read(ARCHIVE_BYTES + 1)
    if hashlib.sha256(archive).hexdigest() != digest:
        raise StorageError("the code was cut short or damaged on its way: try again")
    open_folder(root).write(f"{ARCHIVES_FOLDER}/{digest}.tar.gz", archive)


def get_archive(root: str, path: str) -> None:
    if (archive := read_file(resolve(root, path))) is None:
        raise invalid_config(f"the storage no longer holds {path}")
    sys.stdout.buffer.write(archive)


def _printing(command: Callable[..., object]) -> Callable[..., None]:
    return lambda *arguments: json.dump(command(*arguments), sys.stdout)


_VERBS: dict[str, dict[str, Callable[..., None]]] = {
    "commands": {each.__name__: _printing(each) for each in (history, logs, contents, remove, remove_runs)},
    "archives": {"put": put_archive, "get": get_archive},
    "uploads": {
        "put": lambda root, digest: put_upload(root, digest, sys.stdin.buffer),
        "reuse": lambda root, digest: reuse_files(root, digest, json.load(sys.stdin.buffer)),
        "list": _printing(stored_names),
    },
}


def main(module: str) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--root", required=True, help="the storage: a mounted path or an s3:// URL")
    if verbs := _VERBS.get(module):
        parser.add_argument("verb", choices=verbs)
        parser.add_argument("arguments", nargs="*", help="paths within the storage, or an upload's digest")
    else:
        which = parser.add_mutually_exclusive_group(required=True)
        which.add_argument("--folder", help="the run's folder within it")
        which.add_argument("--run", metavar="NAMESPACE/NAME", help="the run whose folder to look for")
        parser.add_argument("--all", action="store_true", help="checkpoints too, and of an unfinished run")
    flags = parser.parse_args()
    try:
        if verbs:
            verbs[flags.verb](flags.root, *flags.arguments)
        else:
            folder = flags.folder or find_folder(flags.root, flags.run)
            export(flags.root, folder, sys.stdout.buffer, everything=flags.all)
    except TrainingError as error:
        sys.exit(error.message)


if __name__ == "__main__":
    main("commands")
