"""Runs a script as a program of its own, in a fork of an interpreter that has imported torch.

    with scripts.started(source, "an argument", cwd=tmp_path) as trainer:
        assert trainer.stdout.readline() == "ready\\n"
        trainer.kill()

    assert scripts.output("import torch; print(torch.ones(2).sum().item())") == "2.0\\n"

That takes milliseconds, where a new interpreter takes seconds. The script is `__main__`, leads a
new session, imports lossfleet anew, and exits as any program does. Use `subprocess` where Python's
own start matters, or a variable that torch reads at import.
"""

import atexit
import contextlib
import functools
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import textwrap
from pathlib import Path

SERVER = Path(__file__).with_name("script_server.py")


class Script:
    """A running script, with a part of `subprocess.Popen`'s interface. Its streams are text."""

    def __init__(self, stdin, stdout, stderr_file, reports):
        self.stdin, self.stdout = stdin, stdout
        self._stderr_file, self._reports = stderr_file, reports
        self.pid = int(reports.readline())
        self.returncode = None

    def errors(self):
        """What it has written to stderr so far."""
        return self._stderr_file.read_text()

    def wait(self):
        if self.returncode is None:
            self.returncode = int(self._reports.readline())
        return self.returncode

    def kill(self):
        if self.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, signal.SIGKILL)


@contextlib.contextmanager
def started(source, *arguments, cwd=None, **environment):
    """The script can import from `cwd` and from this folder. It is killed at the block's end."""
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        script_file, stderr_file = folder / "train.py", folder / "stderr"
        script_file.write_text(textwrap.dedent(source))
        order = {
            "argv": list(map(str, [script_file, *arguments])),
            "cwd": str(cwd or folder),
            "environment": os.environ | environment,
        }
        (folder / "order.json").write_text(json.dumps(order))

        (its_stdin, stdin), (stdout, its_stdout), (reports, its_reports) = (
            os.pipe() for _ in range(3)
        )
        its_stderr = os.open(stderr_file, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
        descriptors = [its_stdin, its_stdout, its_stderr, its_reports]
        socket.send_fds(_server(), [bytes(folder / "order.json")], descriptors)
        for descriptor in descriptors:
            os.close(descriptor)

        script = Script(
            stack.enter_context(open(stdin, "w", buffering=1)),
            stack.enter_context(open(stdout)),
            stderr_file,
            stack.enter_context(open(reports)),
        )
        stack.callback(script.wait)
        stack.callback(script.kill)
        yield script


def output(source, *arguments, **options):
    """What a script prints. It must succeed, and write nothing to stderr."""
    with started(source, *arguments, **options) as script:
        printed = script.stdout.read()
        assert (script.wait(), script.errors()) == (0, ""), script.errors()
        return printed


@functools.cache
def _server():
    """The socket on which the server takes orders. The server ends when that closes."""
    ours, theirs = socket.socketpair()
    with theirs:
        server = subprocess.Popen([sys.executable, SERVER], stdin=theirs, stdout=subprocess.DEVNULL)
    atexit.register(ours.close)
    atexit.register(server.wait)
    atexit.register(server.terminate)
    return ours
