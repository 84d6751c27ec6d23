"""The last that a worker does for its tracker."""

import contextlib
import logging
import shlex

from mnist_api.reasons import Reason
from mnist_api.tracking import TrackingState
from mnist_api.worker import Report
from mnist_store import StorageError, open_folder, read_manifest_text
from mnist_supervisor.config import WorkerConfig
from mnist_supervisor.tracking.tracker import Tracker

log = logging.getLogger(__name__)
_SECONDS_AT_THE_END = 30
_SECONDS_BEFORE_A_RESTART = 2  # the next start sends the rest


def end_tracking(tracker: Tracker, config: WorkerConfig, ending: Report) -> TrackingState | None:
    if not tracker.has_begun and ending.result and config.folder:  # an earlier start got to the end
        folder = open_folder(config.folder)
        with contextlib.suppress(StorageError):
            tracker.begin(read_manifest_text(folder) or "", folder)
    if not tracker.has_begun:
        return None
    status = {Reason.COMPLETED: "FINISHED", Reason.INTERRUPTED: "KILLED"}.get(Reason(ending.reason), "FAILED")
    may_go_on = config.mode == "pod" and not ending.result
    seconds = _SECONDS_BEFORE_A_RESTART if may_go_on else _SECONDS_AT_THE_END
    if tracker.end(status, ending.result, seconds=seconds):
        return tracker.state
    if not config.folder:
        rest = "with no storage the rest is lost"
    elif config.mode == "pod":
        rest = f"once the run has ended, `kubectl mnist track {config.name}` sends the rest"
    else:
        rest = f"`mnist-train track {shlex.quote(config.folder)}` sends the rest"
    error = f"{tracker.state.error or 'MLflow was too slow'}; {rest}"
    log.warning("tracking is incomplete: %s", error)
    return tracker.state.replace(error=error)
