"""What `sitecustomize` does last in a rank's own process."""

import os

from mnist_runtime.spares import FOLDER_VARIABLE, LINK_VARIABLE
from mnist_runtime.spares.notes import Notes
from mnist_runtime.spares.watch import ImportWatch


def start() -> None:
    """Takes both variables away, so that no child of the script takes itself for the rank."""
    variables, held = dict(os.environ), None
    notes = Notes(os.environ.pop(FOLDER_VARIABLE))
    if link := os.environ.pop(LINK_VARIABLE, None):
        try:
            from mnist_runtime.spares.spare import Spare

            held = Spare(notes, int(link), variables).wait()
        except BaseException:  # Python would print it, and then run the script beside the rank
            import traceback

            traceback.print_exc()
            os._exit(1)
    ImportWatch(notes, held)
