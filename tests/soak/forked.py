"""Runs `mnist-train` without paying for imports: its processes are forks of one that has done them.

The flags, the supervisor and the ranks' environment are the real ones. Only exec is left out.
"""

import atexit
import gc
import importlib
import logging
import multiprocessing
import os
import runpy
import shutil
import signal
import subprocess
import sys
import threading
import traceback
from pathlib import Path
from types import SimpleNamespace

from tests.soak.project import VARIABLES

_IMPORTS = (
    "numpy.random",
    "torch._dynamo",
    "torch.distributed.checkpoint.state_dict",
    "torch.distributed.fsdp",
    "torch.distributed.optim",
    "torch.distributed.tensor",
    "mnist_trainer.__main__",
    "mnist_trainer.command",
    "mnist_supervisor.programs.command",
    "mnist_supervisor.round",
    "mnist_supervisor.worker",
)
FRAMEWORKS = (
    *("transformers.trainer", "lightning.pytorch", "pytorch_lightning", "torch.utils.tensorboard"),
    "deepspeed.runtime.zero.muon.muon_optimizer",
)


def preload(*libraries):
    assert "torch" not in sys.modules, "torch must not start threads before a fork"
    os.environ.update(VARIABLES)
    if libraries:  # bitsandbytes would look for a kernel on the hub
        os.environ["HF_HUB_OFFLINE"] = "1"
    multiprocessing.set_start_method(None, force=True)  # a pool's process has that of its pool
    gc.disable()  # a quarter of the imports' time
    for name in (*_IMPORTS, *libraries):
        importlib.import_module(name)
    importlib.import_module("mnist_store.tensorboard").load_messages()
    gc.freeze()
    gc.enable()


class Signalled:
    """Popen's signals, for a class with `pid` and `poll`."""

    def terminate(self):
        self._send(signal.SIGTERM)

    def kill(self):
        self._send(signal.SIGKILL)

    def _send(self, number):
        if self.poll() is None:
            os.kill(self.pid, number)


class Fork(Signalled):
    """Calls a function in a child process, and is used like a Popen."""

    def __init__(self, function):
        sys.stdout.flush()
        self.pid, self.returncode = os.fork(), None
        if self.pid == 0:
            try:
                os._exit(function() or 0)
            except BaseException:
                traceback.print_exc()
            finally:
                os._exit(1)

    def poll(self):
        return self.wait(os.WNOHANG)

    def wait(self, options=0):
        if self.returncode is None:
            pid, status = os.waitpid(self.pid, options)
            self.returncode = os.waitstatus_to_exitcode(status) if pid else None
        return self.returncode


def start_forked(words, folder, log):
    """In place of `project.start_command`."""

    def supervise():
        from mnist_trainer.__main__ import main

        enter(folder, log.fileno())
        fork_script_ranks()
        sys.argv = ["mnist-train", *words]
        main()

    return Fork(supervise)


def fork_script_ranks():
    """For a supervisor that is about to start in this process."""
    os.environ["MNIST_WARM_RESTARTS"] = "0"  # a fork is warm already
    importlib.import_module("mnist_supervisor.ranks.command").subprocess = SimpleNamespace(Popen=_start_rank)


def enter(folder, output):
    os.setsid()
    os.chdir(folder)
    os.dup2(output, 1)
    os.dup2(output, 2)
    # Not closed: an inherited file object closes its number when it is collected, whoever has it by then.
    null = os.open(os.devnull, os.O_RDWR)
    for descriptor in {int(each.name) for each in Path("/dev/fd").iterdir()} - {1, 2, null}:
        os.dup2(null, descriptor, inheritable=descriptor == 0)


def _start_rank(command, *, cwd, env, stdout, preexec_fn, **options):
    """Only a file for this Python can be forked. Any other command is started as usual."""
    if shutil.which(command[0], path=env["PATH"]) != sys.executable or not command[1].endswith(".py"):
        return subprocess.Popen(command, cwd=cwd, env=env, stdout=stdout, preexec_fn=preexec_fn, **options)

    def rank():
        enter(cwd, stdout)
        preexec_fn()
        _start_python(env, Path(command[1]).absolute().parent)
        return _run_script(command[1:])

    return Fork(rank)


def _start_python(environment, script_folder):
    """Undoes what the supervisor did to this interpreter, and does what a new one would."""
    gc.enable()
    logging.root.handlers.clear()
    logging.root.setLevel(logging.WARNING)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    os.environ.clear()
    os.environ.update(environment)
    for name in [
        each for each in sys.modules if each.partition(".")[0] in ("mnist_runtime", "sitecustomize")
    ]:
        del sys.modules[name]
    sys.path[:0] = [str(script_folder), *environment["PYTHONPATH"].split(os.pathsep)]
    importlib.import_module("sitecustomize")
    startup = importlib.import_module("mnist_runtime.startup")
    for name in [each for each in startup._JOINS if each in sys.modules]:  # its hook waits for their import
        startup.join(name, sys.modules[name])


def _run_script(words):
    sys.argv, code = words, 0
    try:
        runpy.run_path(str(Path(words[0]).absolute()), run_name="__main__")
    except SystemExit as ending:
        code = ending.code if isinstance(ending.code, int) else int(ending.code is not None)
    except BaseException:
        sys.excepthook(*sys.exc_info())
        code = 1
    threading._shutdown()
    atexit._run_exitfuncs()
    sys.stdout.flush()
    return code
