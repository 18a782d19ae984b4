"""Runs `lossfleet serve` for a test."""

import contextlib
import re
import subprocess
import sys
from typing import NamedTuple


class RunningNode(NamedTuple):
    address: str
    process: subprocess.Popen
    line: str


@contextlib.contextmanager
def serving(*options, listen="127.0.0.1:0", **popen):
    command = [sys.executable, "-m", "lossfleet", "serve", "--listen", listen, *map(str, options)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, **popen) as process:
        try:
            line = process.stdout.readline()
            assert line, f"the node exited with code {process.wait()}"
            yield RunningNode(re.search(r"listening on (\S+)", line)[1], process, line)
        finally:
            process.terminate()
            try:
                process.wait(10)
            except subprocess.TimeoutExpired:
                process.kill()
