"""mnist-train. It only supervises: torch is imported by the process that forks the ranks."""

import os
import sys
from typing import NoReturn

from mnist_supervisor.main import Invocation, Supervised, run_worker
from mnist_trainer.results import COMMANDS

# Without it, macOS aborts a forked rank that touches Objective-C, as torch does. It is read only at exec.
_FORK_SAFETY = "OBJC_DISABLE_INITIALIZE_FORK_SAFETY"


def main() -> NoReturn:
    if sys.argv[1:2] and sys.argv[1] in COMMANDS:
        sys.exit(_use_finished_run(sys.argv[1:]))
    if sys.argv[1:2] == ["why"]:
        sys.exit(_why(sys.argv[2:]))
    if sys.argv[1:2] == ["track"]:
        _track()
    if sys.argv[1:2] == ["verify"]:
        from mnist_trainer.verify.command import main as verify

        sys.exit(verify(sys.argv[2:]))
    if sys.platform == "darwin" and _FORK_SAFETY not in os.environ:
        os.execve(sys.executable, sys.orig_argv, os.environ | {_FORK_SAFETY: "YES"})
    run_worker(_make_worker)


def _track() -> None:
    """The command that a pod runs for `kubectl mnist track`. It exits."""
    import runpy

    from mnist_api.tracking import TRACKING_MODULE

    del sys.argv[1]
    runpy.run_module(TRACKING_MODULE, run_name="__main__")


def _make_worker(invocation: Invocation) -> Supervised:
    from mnist_trainer.command import make_worker

    return make_worker(sys.argv[1:], invocation)


def _use_finished_run(arguments: list[str]) -> int:
    _require("trainer", "torch", "numpy", "PIL", "jinja2")
    from mnist_trainer.results.commands import run_command

    return run_command(arguments)


def _why(arguments: list[str]) -> int:
    _require("supervisor", "google_crc32c")
    from mnist_trainer.results.why import run_why

    return run_why(arguments)


def _require(extra: str, *modules: str) -> None:
    """An install of the plugin alone has this command too, and a fetched run invites it."""
    from importlib.util import find_spec

    from mnist_api.reasons import Reason
    from mnist_api.worker import exit_code

    for module in modules:
        if find_spec(module) is None:
            print(f"error: {module} is not installed: pip install 'mnist-operator[{extra}]'", file=sys.stderr)
            sys.exit(exit_code(Reason.INVALID_CONFIG))


if __name__ == "__main__":
    main()
