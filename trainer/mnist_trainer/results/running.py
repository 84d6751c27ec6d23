"""What the commands for a run's folder share: finding the folder, and ending with one line."""

import io
import logging
import os
import signal
import sys
from collections.abc import Callable
from pathlib import Path

import mnist_store as storage
from mnist_api.failure import TrainingError, invalid_config
from mnist_api.names import MODEL_FILE
from mnist_api.worker import exit_code
from mnist_trainer.user_code import for_saved_run

RUN_HELP = "the run's folder, or its s3:// URL"


def exit_code_of(command: Callable[[], int]) -> int:
    """Runs it, and prints a failure that is understood as one line."""
    logging.basicConfig(level=logging.WARNING, format="%(message)s")
    if isinstance(sys.stdout, io.TextIOWrapper):  # a user's text may be beyond the locale
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        code = command()
        sys.stdout.flush()
    except TrainingError as error:
        return complain(error)
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:  # as under `| head`; Python's own last flush must not meet it again
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    return code


def complain(error: TrainingError) -> int:
    print(f"error: {for_saved_run(error.message)}", file=sys.stderr)
    return exit_code(error.reason)


def open_run_folder(location: str) -> storage.Folder:
    if location.endswith(MODEL_FILE) and Path(location).is_file():
        location = str(Path(location).parent)
    if "://" not in location and not Path(location).is_dir():
        raise invalid_config(
            f"{location} is no folder: name a run's --output, or what kubectl mnist fetch wrote"
        )
    return storage.open_folder(location)
