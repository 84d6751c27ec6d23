"""Turns the generations of work/ on a served claim into the plain folder that a mounted claim has."""

import shutil
from pathlib import Path

from mnist_api.names import GENERATIONS_FOLDER, WORK_FOLDER
from mnist_store.volume import VolumeFolder
from mnist_store.work import SERVED_MARKER, read_work
from mnist_store.work_files import explained, make_entry, scan, set_mode_and_time


def mark_as_served(run: VolumeFolder) -> None:
    if not (run.path / SERVED_MARKER).exists():
        run.write(SERVED_MARKER, b"")


def flatten_work(run: VolumeFolder) -> None:
    """The generation goes only once work/ equals it, so this can be cut short and repeated."""
    stored, root = read_work(run), run.path / WORK_FOLDER
    with explained("write", root):
        if stored.generation:
            root.mkdir(exist_ok=True)
            present = scan(root)
            for name, found in sorted(present.items(), reverse=True):
                if name not in stored.entries or stored.entries[name].kind != found.entry.kind:
                    (Path.rmdir if found.entry.kind == "folder" else Path.unlink)(root / name)
                    del present[name]
            for name, entry in stored.entries.items():
                if entry.kind != "file":
                    make_entry(root, name, entry)
                elif name in stored.outdated or name not in present:
                    run.write_pieces(f"{WORK_FOLDER}/{name}", stored.content(name))
            for name, entry in reversed(stored.entries.items()):
                set_mode_and_time(root, name, entry)
        for name in run.names(GENERATIONS_FOLDER):  # the newest last, and all before their pieces
            if name.endswith(".json.gz"):
                run.delete(name)
        shutil.rmtree(run.path / GENERATIONS_FOLDER, ignore_errors=True)
