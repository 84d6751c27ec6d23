"""The client's upload against the store's real commands, which run here in place of a pod."""

import io
import subprocess
import sys
import tarfile
from contextlib import contextmanager

from mnist_client.storage_pod.store import StoreCommands
from mnist_client.submit.upload import send_files
from mnist_store import open_folder


def upload(root, dataset, before=lambda verb: None):
    """Returns the names of the files whose content was sent."""
    sent = set()

    @contextmanager
    def python(module, root_flag, verb, *arguments, write):
        before(verb)
        given = io.BytesIO()
        if write:
            write(given)
        if verb == "put":
            with tarfile.open(fileobj=io.BytesIO(given.getvalue())) as archive:
                sent.update(archive.getnames())
        command = [sys.executable, "-m", module, root_flag, verb, *arguments]
        done = subprocess.run(command, input=given.getvalue(), stdout=subprocess.PIPE, check=True)
        yield io.BytesIO(done.stdout)

    send_files(StoreCommands(python, root), dataset, list(dataset.files))
    return sent


def stored_files(root, dataset):
    folder = open_folder(f"{root}/{dataset.path}")
    return {name: folder.read(name) for name in folder.names("")}
