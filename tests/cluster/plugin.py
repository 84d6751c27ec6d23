"""`kubectl mnist`, found by kubectl as a user's would be."""

import os
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

from tests.cluster.kube import PATIENCE


class Plugin:
    def __init__(self, namespace, folder, programs=Path(sys.executable).parent):
        self.namespace, self.folder = namespace, folder
        self.environment = os.environ | {"PATH": f"{programs}{os.pathsep}{os.environ['PATH']}"}

    @contextmanager
    def started(self, *args):
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        command = ["kubectl", "mnist", "-n", self.namespace.name, *map(str, args)]
        with subprocess.Popen(
            command, cwd=self.folder, env=self.environment, text=True, process_group=0, **pipes
        ) as process:
            try:
                yield process
            finally:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)

    def __call__(self, *args, given="", code=0):
        with self.started(*args) as process:
            try:
                out, err = process.communicate(given, timeout=PATIENCE)
            except subprocess.TimeoutExpired as error:
                error.add_note(self._stacks())
                raise
        assert (process.returncode, "Traceback" in err) == (code, False), f"{out}\n{err}"
        return subprocess.CompletedProcess(args, code, out, err)

    def _stacks(self):
        """Of every run in the namespace, since a rare hang may not show itself again."""
        shown = []
        for run in self.namespace.get("mnisttrainings")["items"]:
            with self.started("stacks", run["metadata"]["name"]) as process:
                shown += process.communicate(timeout=PATIENCE)
        return "\n".join(shown)


def press_ctrl_c(process):
    """A terminal sends it to the plugin's kubectl processes too."""
    os.killpg(process.pid, signal.SIGINT)
    return process.wait(PATIENCE)
