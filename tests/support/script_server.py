"""The program that imports torch once, and forks a script for each order from scripts.py."""

import gc
import importlib
import json
import os
import signal
import socket
import sys
import types
from pathlib import Path


def fork_for_each_order():
    """Returns in each fork, with the order's file and descriptors. Orders come on stdin."""
    signal.signal(signal.SIGCHLD, lambda *_: os.waitpid(-1, os.WNOHANG))
    with socket.socket(fileno=os.dup(0)) as orders:
        while True:
            order_file, descriptors, *_ = socket.recv_fds(orders, 4096, 4)
            if not order_file:
                sys.exit()
            if os.fork() == 0:
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                return Path(os.fsdecode(order_file)), descriptors
            for descriptor in descriptors:
                os.close(descriptor)


def fork_and_report(streams, reports):
    """Returns in the fork alone. Its parent reports its process id, and then its exit code."""
    if (pid := os.fork()) == 0:
        os.close(reports)
        return
    try:
        for descriptor in streams:
            os.close(descriptor)
        os.write(reports, b"%d\n" % pid)
        os.write(reports, b"%d\n" % os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
    finally:
        os._exit(0)


def run_script(streams, argv, cwd, environment):
    os.setsid()
    for number, descriptor in enumerate(streams):
        os.dup2(descriptor, number)
        os.close(descriptor)
    # The old object has noted that its file can seek, which a pipe cannot.
    sys.stdout = sys.__stdout__ = open(1, "w", closefd=False)  # noqa: SIM115
    os.environ.clear()
    os.environ.update(environment)
    os.chdir(cwd)
    sys.argv[:] = argv
    sys.path.insert(0, cwd)
    script = sys.modules["__main__"] = types.ModuleType("__main__")
    script.__file__ = argv[0]
    exec(compile(Path(argv[0]).read_text(), argv[0], "exec"), vars(script))


if __name__ == "__main__":
    # On macOS, autograd aborts in a child that was forked after torch was loaded.
    if sys.platform != "darwin":
        gc.disable()
        importlib.import_module("torch")
        gc.freeze()
        gc.enable()
    order_file, (*streams, reports) = fork_for_each_order()
    fork_and_report(streams, reports)
    run_script(streams, **json.loads(order_file.read_text()))
