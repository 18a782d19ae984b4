"""The files through which a node's workers share their tapes. No worker ever waits for another.

Each key has a folder, with these files:

    claim             whoever records holds its lock; any other runs its samples as they are
    NAME.tape         a tape, which every worker maps
    NAME.layout       its `Layout`
    NAME.compared-N   publishes the tape, which has been compared N times since its recording
    NAME.refused      why a recording gave no tape
    dropped           why none of the key's tapes may be used

A file gets its name only when it is whole. Any may vanish, when the folder has grown too large.
"""

import contextlib
import fcntl
import os
import secrets
import shutil
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from ...tape import Tape
from .results import Layout

# The bounds on a node's tapes, and on a worker's. Each mapped tape takes a file descriptor.
MOST_BYTES = 1 << 30
MOST_TAPES = 256
_COMPARED = "compared-"
_MOST_DEATHS = 2
_DEATHS = "its worker died while fn was being recorded"


@dataclass(slots=True)
class Listing:
    """What a key's folder holds at one moment."""

    comparisons: dict[str, int] = field(default_factory=dict)  # by the name of each tape
    refusals: list[str] = field(default_factory=list)  # the names of their files
    is_dropped: bool = False


class KeyFolder:
    """The files of one key, under the node's folder `root`. Both are made on first need."""

    def __init__(self, root: str, key: bytes) -> None:
        self._root, self._path = root, os.path.join(root, key.hex())

    def listing(self) -> Listing:
        found = Listing()
        try:
            files = os.listdir(self._path)
        except OSError:
            return found
        for file in files:
            name, _, kind = file.partition(".")
            if kind.startswith(_COMPARED):
                found.comparisons[name] = int(kind.removeprefix(_COMPARED))
            elif kind == "refused":
                found.refusals.append(file)
            elif file == "dropped":
                found.is_dropped = True
        return found

    def load(self, name: str) -> tuple[Tape, Layout]:
        """Raises OSError if it has gone."""
        _check_private(self._root)
        layout = Layout.unpack(Path(self._path, f"{name}.layout").read_bytes())
        return Tape.load(Path(self._path, f"{name}.tape")), layout

    def text(self, file: str) -> str:
        try:
            return Path(self._path, file).read_text(errors="replace")
        except OSError:
            return ""

    def note_use(self) -> None:
        # The file system's own clock is coarser than a step.
        now = time.time_ns()
        with contextlib.suppress(OSError):
            os.utime(self._path, ns=(now, now))

    @contextlib.contextmanager
    def claim(self) -> Iterator[bool]:
        """Says whether this worker may record. The system frees the claim of one that dies."""
        with contextlib.suppress(FileExistsError):
            os.mkdir(self._root, 0o700)
        _check_private(self._root)
        os.makedirs(self._path, exist_ok=True)
        with open(Path(self._path, "claim"), "ab", buffering=0) as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                yield False
                return
            # The file has one byte for each recording in a row that has not ended.
            if os.fstat(file.fileno()).st_size >= _MOST_DEATHS:
                self.drop(_DEATHS)
            file.write(b".")
            try:
                yield True
            finally:
                file.truncate(0)
                # A child that fn has forked would keep the lock.
                fcntl.flock(file, fcntl.LOCK_UN)

    def publish(self, tape: Tape, layout: Layout) -> None:
        name = secrets.token_hex(8)
        tape.save(Path(self._path, f"{name}.tape"))
        Path(self._path, f"{name}.layout").write_bytes(layout.pack())
        Path(self._path, f"{name}.{_COMPARED}0").touch()
        _trim(self._root, self._path)

    def count_comparison(self, name: str, before: int, after: int) -> bool:
        """Raises the tape's count. Returns False if another worker has done so first."""
        marker = os.path.join(self._path, f"{name}.{_COMPARED}")
        try:
            os.rename(f"{marker}{before}", f"{marker}{after}")
        except OSError:
            return False
        return True

    def remove(self, name: str) -> None:
        with contextlib.suppress(OSError):
            for file in Path(self._path).glob(f"{name}.*"):
                file.unlink(missing_ok=True)

    def refuse(self, cause: str) -> None:
        self._write(f"{secrets.token_hex(8)}.refused", cause)
        _trim(self._root, self._path)

    def drop(self, cause: str) -> None:
        with contextlib.suppress(OSError):
            self._write("dropped", cause)
            for file in Path(self._path).glob("*.tape"):
                file.unlink()

    def _write(self, file: str, text: str) -> None:
        unfinished = Path(self._path, f"{secrets.token_hex(8)}.unfinished")
        unfinished.write_text(text, errors="replace")
        unfinished.replace(Path(self._path, file))


def _check_private(root: str) -> None:
    """Native code follows a tape blindly, so no other user may have had a hand in one."""
    status = os.lstat(root)
    if status.st_uid != os.getuid() or status.st_mode & 0o077:
        raise PermissionError(f"{root} is open to other users")


def _trim(root: str, newest: str) -> None:
    """Removes the keys that were used least recently, until the rest fit the bounds."""
    folders = []
    for folder in Path(root).iterdir():
        with contextlib.suppress(OSError):
            size = sum(file.stat().st_size for file in folder.iterdir())
            folders.append((folder.stat().st_mtime, size, str(folder)))
    total = 0
    for count, (_, size, path) in enumerate(sorted(folders, reverse=True), 1):
        total += size
        if (total > MOST_BYTES or count > MOST_TAPES) and path != newest:
            shutil.rmtree(path, ignore_errors=True)
