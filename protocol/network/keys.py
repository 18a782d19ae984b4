"""The key that a trainer and its nodes share: its file, and the CURVE keys that come from it.

The file holds one line: ``lossfleet-key-1:`` and 32 random bytes in hexadecimal.
"""

import hashlib
import hmac
import json
import os
import re
import secrets
import tempfile
import warnings
from pathlib import Path

import platformdirs
import zmq
from zmq.utils import z85

_PREFIX = "lossfleet-key-1:"


class Key:
    """Both sides derive both key pairs, so each can check the other."""

    def __init__(self, secret: bytes, path: Path) -> None:
        self.path = path
        self.node_secret, self.trainer_secret = (
            z85.encode(hashlib.blake2b(key=secret, person=role, digest_size=32).digest())
            for role in (b"node", b"trainer")
        )
        self.node_public = zmq.curve_public(self.node_secret)
        self.trainer_public = zmq.curve_public(self.trainer_secret)

    def admits(self, public: bytes) -> bool:
        return hmac.compare_digest(public, z85.decode(self.trainer_public))


def default_path() -> Path:
    return platformdirs.user_config_path("lossfleet") / "key"


def find(given: str | os.PathLike[str] | None) -> Path:
    chosen = given or os.environ.get("LOSSFLEET_KEY_FILE", "").strip()
    if _PREFIX in os.fspath(chosen).lower():
        # Every later message would repeat it as the file's name.
        raise ValueError("the key itself was given in place of its file's path. Give the path.")
    return Path(os.path.expanduser(chosen)) if chosen else default_path()


def create(path: Path) -> None:
    """Raises FileExistsError rather than overwrite."""
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    # Nodes that start together on a shared home folder must never read half a key.
    with tempfile.NamedTemporaryFile("w", dir=path.parent) as draft:
        draft.write(f"{_PREFIX}{secrets.token_hex(32)}\n")
        draft.flush()
        os.link(draft.name, path)


def read(path: Path) -> Key:
    """Raises ValueError with the cause, and never with the file's content."""
    try:
        data = path.read_bytes()
        # PowerShell's `>` writes UTF-16.
        text = data.decode(json.detect_encoding(data)).strip()
    except FileNotFoundError:
        raise ValueError(
            f"there is no key file at {path}. Trainer and nodes need the same key: copy it here, "
            "name it in LOSSFLEET_KEY_FILE, or make a first one with `lossfleet keygen`."
        ) from None
    except OSError as error:
        raise ValueError(f"the key file {path} cannot be read: {error.strerror}.") from None
    except UnicodeError:
        raise ValueError(f"the key file {path} is not text. Copy it again.") from None
    if not re.fullmatch(f"{_PREFIX}[0-9a-f]{{64}}", text, re.IGNORECASE):
        cut = len(text) < len(_PREFIX) + 64 and _PREFIX.startswith(text[: len(_PREFIX)])
        fault = "is empty" if not text else "is cut short" if cut else "is not a lossfleet key"
        raise ValueError(
            f"the key file {path} {fault}: it should be one line, `{_PREFIX}` and 64 hexadecimal "
            "digits. Copy it again, or make a new one with `lossfleet keygen`."
        )
    if path.stat().st_mode & 0o044:
        warnings.warn(
            f"other users can read the key file {path}, and so run code on your nodes. "
            "Make it private with `chmod 600`.",
            stacklevel=3,
        )
    return Key(bytes.fromhex(text[len(_PREFIX) :]), path)
