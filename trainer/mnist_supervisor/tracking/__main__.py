"""Sends MLflow what it lacks of a run that has ended, from the run's folder."""

import argparse
import logging
import re
import sys
from contextlib import nullcontext

from mnist_api.documents import parse_documents
from mnist_api.export import UID_PATTERN
from mnist_api.failure import TrainingError, invalid_config
from mnist_api.manifest import ManifestError, parse_spec
from mnist_api.names import IDENTITY_FILE, MANIFEST_FILE
from mnist_api.tracking import Mlflow
from mnist_store import open_folder, read_manifest_text, read_result, resolve
from mnist_supervisor.tracking.tracker import Tracker

_SECONDS = 3000


def _catch_up(flags: argparse.Namespace) -> str:
    """Returns the run's page."""
    location, uid, status = resolve(flags.root or None, flags.run), flags.uid, flags.status
    folder = open_folder(location)
    if (manifest := read_manifest_text(folder)) is None:
        raise invalid_config(f"{location} holds no {MANIFEST_FILE}: name the folder of a run that has begun")
    spec = parse_spec(parse_documents(manifest)[0]["spec"])
    stored = spec.tracking and spec.tracking.mlflow
    settings = Mlflow.model_validate_json(flags.mlflow) if flags.mlflow else stored
    if not settings:
        raise invalid_config(f"the run has no tracker: add spec.tracking to {location}/{MANIFEST_FILE}")
    if (result := read_result(folder)) and not status:
        status = "FAILED" if result.shortfall(spec.min_accuracy) else "FINISHED"
    if named := re.search(rf"-({UID_PATTERN})/?$", location):
        uid = uid or named[1]
    may_be_copy = not uid and "://" not in location
    if may_be_copy and all(folder.read(name) is None for name in (IDENTITY_FILE, ".lock")):
        raise invalid_config(
            f"{location} is a copy: send it from where it trained, as with `kubectl mnist track`"
        )
    with nullcontext() if uid else folder.lock():  # a run that trains sends its own rows
        tracker = Tracker(settings, uid=uid, namespace=flags.namespace)
        tracker.begin(manifest, folder, ended=True)
        if not tracker.end(status, result, seconds=_SECONDS):
            raise invalid_config(
                tracker.state.error or f"MLflow at {settings.uri} does not answer: try again"
            )
    return str(tracker.state.url)


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="mnist-train track", description=__doc__)
    parser.add_argument("run", metavar="RUN", help="the run's folder, or its s3:// URL")
    for flag in ("--root", "--mlflow", "--uid", "--namespace", "--status"):  # what only a cluster knows
        parser.add_argument(flag, default="", help=argparse.SUPPRESS)
    flags = parser.parse_args(arguments)
    logging.disable()  # an error is one line
    try:
        print(_catch_up(flags))
    except (TrainingError, ManifestError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
