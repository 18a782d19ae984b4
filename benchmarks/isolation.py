"""Move the run into a network namespace that has only loopback.

Ray and Dask look up outside addresses when they start, so they run nowhere else.
"""

import fcntl
import os
import socket
import struct
import subprocess
import sys

import psutil

_UNSHARE = ["unshare", "--map-root-user", "--net"]
_ENTERED = "LOSSFLEET_BENCHMARK_NAMESPACE"
_SIOCSIFFLAGS, _IFF_UP = 0x8914, 1


def is_isolated() -> bool:
    up = {name for name, link in psutil.net_if_stats().items() if link.isup}
    return _ENTERED in os.environ and up == {"lo"}


def isolate() -> None:
    """Run this command again inside a namespace. Returns there, or where none can be made."""
    if _ENTERED in os.environ:
        with socket.socket() as handle:
            fcntl.ioctl(handle, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))
        return
    # The probe takes both steps: some systems grant the namespace, but no rights inside it.
    environment = {**os.environ, _ENTERED: "1"}
    probe = [*_UNSHARE, sys.executable, "-c", f"import {__name__} as m; m.isolate()"]
    try:
        subprocess.run(probe, env=environment, check=True, capture_output=True, timeout=30)
    except (OSError, subprocess.SubprocessError):
        return
    os.execvpe(_UNSHARE[0], [*_UNSHARE, sys.executable, *sys.orig_argv[1:]], environment)
