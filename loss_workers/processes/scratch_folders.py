"""Removes the `TemporaryDirectory` objects that a worker had open when it died.

A killed process cannot clean up. So a worker lists their paths in shared memory as it makes them,
and whoever outlives it removes the folders that are still listed.
"""

import functools
import os
import secrets
import shutil
import tempfile
import threading
import weakref
from collections.abc import Callable
from typing import Any

from ...protocol.codec import Array

# A folder beyond these bounds is not listed.
_SLOTS = 127
_PATH_BYTES = 1024


def new_folder_name() -> str:
    """A path for a temporary folder that may never be needed. Nothing is made."""
    return os.path.join(tempfile.gettempdir(), f"lossfleet-tapes-{secrets.token_hex(12)}")


class ScratchFolders:
    """The list of one worker's open temporary folders: a flag for each slot, then their paths."""

    SIZE = _SLOTS + _SLOTS * _PATH_BYTES

    def __init__(self, block: Array) -> None:
        self._is_used = block[:_SLOTS]
        self._paths = block[_SLOTS:].reshape(_SLOTS, _PATH_BYTES)
        self._lock = threading.Lock()

    def clear(self) -> None:
        self._is_used[:] = 0

    def remove_all(self) -> None:
        """Call it once the worker and the processes that it started are dead."""
        for slot in self._is_used.nonzero()[0]:
            path = self._paths[slot].tobytes().partition(b"\0")[0]
            shutil.rmtree(path, ignore_errors=True)
        self.clear()

    def list_new_folders(self) -> None:
        """From now on, each `TemporaryDirectory` of this process is listed while it is open."""
        kind: Any = tempfile.TemporaryDirectory
        create, clean_up, worker = kind.__init__, kind.cleanup, os.getpid()
        unlisters = weakref.WeakKeyDictionary[object, Callable[[], object]]()

        def unlist(slot: int) -> None:
            # A child that the worker has forked shares this memory, but not the worker's fate.
            if os.getpid() == worker:
                self._is_used[slot] = 0

        @functools.wraps(create)
        def create_and_list(folder: Any, *arguments: Any, **keywords: Any) -> None:
            create(folder, *arguments, **keywords)
            is_kept = not keywords.get("delete", True)
            if os.getpid() == worker and not is_kept and (slot := self._list(folder.name)) >= 0:
                unlisters[folder] = weakref.finalize(folder, unlist, slot)

        @functools.wraps(clean_up)
        def clean_up_and_unlist(folder: object) -> None:
            clean_up(folder)
            if unlister := unlisters.pop(folder, None):
                unlister()

        kind.__init__, kind.cleanup = create_and_list, clean_up_and_unlist

    def _list(self, name: str | bytes) -> int:
        """Returns the folder's slot, or -1 if there is none for it."""
        path = os.fsencode(os.path.abspath(name)) + b"\0"
        with self._lock:
            slot = self._is_used.tobytes().find(0) if len(path) <= _PATH_BYTES else -1
            if slot >= 0:
                self._paths[slot].data[: len(path)] = path
                # The flag comes last: half a path could name a folder that is not ours.
                self._is_used[slot] = 1
        return slot
