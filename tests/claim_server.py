"""The server of a claim, as its pod runs it, on loopback."""

import os
import secrets
import socket
import subprocess
import sys

from mnist_api.names import SERVER_MODULE, SERVER_TOKEN_VARIABLE, SERVER_VARIABLE
from tests.programs import free_ports

FOLDER = "team/run-1234"


class ClaimServer:
    def __init__(self, root):
        self.root, self.port, self.token = root, free_ports("127.0.0.1", 1)[0], secrets.token_hex(16)
        self.process = None
        self.start()

    def environment(self):
        """A worker's."""
        return {SERVER_VARIABLE: f"127.0.0.1:{self.port}", SERVER_TOKEN_VARIABLE: self.token}

    def connect(self):
        return socket.create_connection(("127.0.0.1", self.port), 30)

    def start(self):
        if self.process and self.process.poll() is None:
            return
        flags = [f"--root={self.root}", f"--folder={FOLDER}", "--host=127.0.0.1", f"--port={self.port}"]
        self.process = subprocess.Popen(
            [sys.executable, "-m", SERVER_MODULE, *flags],
            env=os.environ | self.environment(),
            stderr=subprocess.PIPE,
            text=True,
        )
        assert (line := self.process.stderr.readline()).startswith("Serving"), line

    def stop(self):
        self.process.kill()
        self.process.communicate()
