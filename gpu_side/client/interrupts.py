"""Lets Ctrl-C end a wait on one of autograd's device threads.

Python runs signal handlers on the main thread, which meanwhile waits for backward in C++. Only
faulthandler can catch a signal for another thread: it writes to a file, whose growth is the sign.
"""

import faulthandler
import functools
import os
import signal
import sys
import threading
import traceback

from ...protocol.machine import system

_file = functools.cache(lambda pid: system.anonymous_file())
_listeners: list[None] = []
_lock = threading.Lock()


def acquire(gate: threading.Lock, seconds: float) -> None:
    """Tries for that long. Autograd passes a `KeyboardInterrupt` on to the main thread."""
    if not _holds_up_ctrl_c():
        gate.acquire(timeout=seconds)
        return
    with _lock:
        file = _file(os.getpid())
        before = os.fstat(file).st_size
        faulthandler.register(signal.SIGINT, file, all_threads=False)
        _listeners.append(None)
    gate.acquire(timeout=seconds)
    with _lock:
        _listeners.pop()
        if not _listeners:
            faulthandler.unregister(signal.SIGINT)
    if os.fstat(file).st_size > before:
        raise KeyboardInterrupt


def _holds_up_ctrl_c() -> bool:
    """A handler of the user's own is left to run when backward has ended."""
    if not isinstance(threading.current_thread(), threading._DummyThread):
        return False
    main = sys._current_frames().get(threading.main_thread().ident or 0)
    callers = (frame.f_code.co_name for frame, _ in traceback.walk_stack(main))
    is_default = signal.getsignal(signal.SIGINT) is signal.default_int_handler
    return is_default and "_engine_run_backward" in callers
