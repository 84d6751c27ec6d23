"""Is `sitecustomize` in every Python process of a script. It joins the libraries that the script imports,
and reports an exception.

It must not import torch: scripts set variables first that torch reads only once. The image's Python may be of
any age, so this file has no newer syntax, and does nothing before 3.10.
"""

import atexit
import faulthandler
import importlib.machinery
import importlib.util
import os
import random
import signal
import site
import sys

PACKAGES_VARIABLE = "MNIST_PACKAGES_DIR"
FIRST_RANDOM_STATE = "_mnist_first_state"
"""An attribute of `random`, by which a loop tells whether the script has seeded it."""
FRAMEWORKS_VARIABLE = "MNIST_FRAMEWORKS"
_OF_FRAMEWORKS = ("frameworks.", "trackers.", "launchers.accelerate")
_SAVES = "a kill may cut off what this script saves"
_RESUMES = "a restart goes on only from what this script saves itself"
_TRACKS = "a restart may begin a new run in the tracker"
# For each library: our functions that are called with it, and what is lost if one fails.
_JOINS = {
    "torch": [
        ("files.savers:protect_torch", _SAVES),
        ("launchers.in_place:leave_to_script", "a launcher may start ranks of its own"),
        ("observer:join", "this script's steps cannot be counted"),
    ],
    "torch.distributed.checkpoint.state_dict_saver": [("files.savers:watch_distributed_saves", _SAVES)],
    "safetensors": [("files.savers:protect_safetensors", _SAVES)],
    "deepspeed.runtime.engine": [("files.savers:protect_deepspeed", _SAVES)],
    "accelerate.state": [("launchers.accelerate:join_on_cpu", "ranks without a GPU may train apart")],
    "transformers.trainer": [("frameworks.hf_trainer:join", _RESUMES)],
    "lightning.pytorch": [("frameworks.lightning_fit:join", _RESUMES)],
    "pytorch_lightning": [("frameworks.lightning_fit:join", _RESUMES)],
    "wandb.sdk.wandb_init": [("trackers.wandb:join", _TRACKS)],
    "mlflow.tracking.client": [("trackers.mlflow:join", _TRACKS)],
}


class _LibraryFinder:
    """Lets the other finders find a library, and acts when it has been run. Some only look for it."""

    def __init__(self) -> None:
        self._searching: set[str] = set()

    def find_spec(self, name: str, *_: object) -> "importlib.machinery.ModuleSpec | None":
        if name not in _JOINS or name in self._searching:
            return None
        self._searching.add(name)
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._searching.remove(name)
        if spec is not None and spec.loader is not None:
            run = spec.loader.exec_module

            def run_and_join(module: "object") -> None:
                run(module)  # type: ignore[arg-type]
                if getattr(module, "__name__", None) == name:  # a loader may serve many modules
                    join(name, module)

            spec.loader.exec_module = run_and_join  # type: ignore[method-assign]
        return spec


def join(name: str, module: "object") -> None:
    """With a module that has just been imported."""
    for ours, loss in _JOINS.get(name, ()):
        path, _, function = ours.partition(":")
        if os.environ.get(FRAMEWORKS_VARIABLE) == "False" and path.startswith(_OF_FRAMEWORKS):
            continue
        if loss == _SAVES and not importlib.import_module("mnist_runtime.files.open_hook").SETTINGS:
            continue
        try:
            getattr(importlib.import_module("mnist_runtime." + path), function)(module)
        except Exception as error:  # whatever this release lacks, the script still runs
            print(f"this release of {name} cannot be followed, so {loss}: {error!r}", file=sys.stderr)


def _report_exceptions() -> None:
    shown = sys.excepthook
    told: list[bool] = []

    def tell(error: "BaseException | None") -> None:
        if error is not None and not told and not hasattr(sys, "ps1"):
            told.append(True)
            importlib.import_module("mnist_runtime.channel").tell_exception(error)

    def hook(kind: "type[BaseException]", error: BaseException, traceback: "object") -> None:
        shown(kind, error, traceback)  # type: ignore[arg-type]
        tell(error)

    sys.excepthook = hook
    atexit.register(lambda: tell(getattr(sys, "last_value", None)))  # a library may replace the hook


def _give_stack_when_asked() -> None:
    """As `channel` has the rank do, which is too slow to import in every child process."""
    try:
        path = os.path.join(os.environ["MNIST_RANK_CHANNEL"], "stacks")  # noqa: PTH118
        faulthandler.register(
            signal.SIGRTMIN + 7, os.open(path, os.O_WRONLY | os.O_APPEND), all_threads=False
        )
    except (AttributeError, KeyError, OSError):
        return


def _prepare_for_restarts() -> None:
    """In a rank's own process. A spare stays in here until it is needed."""
    spares = importlib.import_module("mnist_runtime.spares")
    if spares.FOLDER_VARIABLE in os.environ and "mnist_runtime.launchers.accelerate" not in sys.orig_argv:
        importlib.import_module("mnist_runtime.spares.start").start()


def _run_the_next_sitecustomize() -> None:
    ours = os.path.dirname(__file__)  # noqa: PTH120 (pathlib is slow to import)
    spec = importlib.machinery.PathFinder.find_spec(__name__, [each for each in sys.path if each != ours])
    if spec is not None and spec.loader is not None:
        sys.modules[__name__] = module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


if __name__ == "sitecustomize":
    if sys.version_info >= (3, 10):  # noqa: UP036
        if os.environ.get(PACKAGES_VARIABLE):
            site.addsitedir(os.environ[PACKAGES_VARIABLE])  # for its .pth files
        importlib.import_module("mnist_runtime.launchers.in_place").replace_launcher()
        setattr(random, FIRST_RANDOM_STATE, random.getstate())
        sys.meta_path.insert(0, _LibraryFinder())
        importlib.import_module("mnist_runtime.files.open_hook").install()
        _report_exceptions()
    try:
        _run_the_next_sitecustomize()
    finally:
        if sys.version_info >= (3, 10):  # noqa: UP036
            _prepare_for_restarts()
            _give_stack_when_asked()
