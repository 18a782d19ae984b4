"""Reads the addresses of nodes as people type them, and finds the endpoints behind them."""

import ipaddress
import os
import re
import socket
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple, TypeAlias

DEFAULT_PORT = 7450


class Address(NamedTuple):
    """Where a node listens."""

    host: str
    port: int

    @property
    def ipv6(self) -> bool:
        return ":" in self.host

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if self.ipv6 else f"{self.host}:{self.port}"


# A node, or a folder where nodes announce themselves.
Source: TypeAlias = Address | Path


def describe(source: object) -> str:
    return f"dir:{source}" if isinstance(source, Path) else str(source)


def parse_all(given: Iterable[str | Iterable[str]]) -> list[Source]:
    """Takes strings and lists of them; a string may hold several addresses."""
    texts: list[str] = []
    for entry in given or [os.environ.get("LOSSFLEET_ADDRESS", "")]:
        several = isinstance(entry, Iterable) and not isinstance(entry, (str, bytes))
        for text in entry if several else [entry]:
            if not isinstance(text, str):
                raise TypeError(
                    f'an address is a string such as "host:7450" or "dir:PATH", not {text!r}.'
                )
            texts += _separate(text)
    if not texts:
        unset = "" if given else ", and LOSSFLEET_ADDRESS is not set"
        raise ValueError(f"no address was given{unset}.")
    return list(dict.fromkeys(map(_source, texts)))


def _separate(text: str) -> list[str]:
    found: list[str] = []
    for field in text.split(","):
        words = re.findall(r"(\s*)(\S+)", re.sub(r"(?i)\bdir:\s+", "dir:", field))
        in_folder = False
        for gap, word in words:
            # A folder's name may hold spaces: it runs up to the next word that must be an address.
            if in_folder and not re.match(r"(?i)dir:|tcp://|\S+:\d+/?$", word):
                found[-1] += gap + word
            else:
                found.append(word)
                in_folder = word.lower().startswith("dir:")
    return found


def _source(text: str) -> Source:
    if not text.lower().startswith("dir:"):
        return parse(text)
    return folder(text)


def folder(text: str) -> Path:
    """Where nodes announce themselves, with or without ``dir:``."""
    if not (path := re.sub(r"(?i)^dir:\s*", "", text.strip())):
        raise ValueError(
            f"{text!r} names no folder. Write dir:PATH, and serve with --announce PATH."
        )
    return Path(os.path.expanduser(path)).absolute()


def parse(text: str, *, listening: bool = False) -> Address:
    """A listening address may have port 0, and ``*`` for every interface."""
    text = text.strip()
    scheme, _, rest = text.lower().rpartition("://")
    if scheme not in ("", "tcp"):
        raise ValueError(f"{text!r}: a node speaks TCP, not {scheme}. Write it as host:port.")
    rest = rest.rstrip("/")
    if rest.count(":") > 1 and "[" not in rest:
        raise ValueError(f"{text!r}: put an IPv6 address in brackets, as in [::1]:{DEFAULT_PORT}.")
    if listening and rest.partition(":")[0] == "*":
        rest = "0.0.0.0" + rest[1:]
    match = re.fullmatch(r"(?:\[([^\]]+)\]|([\w.-]+))(?::(.*))?", rest)
    if not match:
        hint = "dir:PATH for a folder" if "/" in rest else "host:port"
        raise ValueError(f"{text!r} is not an address. Write {hint}.")
    host, port = match[2], str(DEFAULT_PORT) if match[3] is None else match[3]
    if match[1]:
        try:
            host = str(ipaddress.ip_address(match[1]))
        except ValueError:
            raise ValueError(f"{text!r}: only an IPv6 address goes in brackets.") from None
    elif host.isdecimal():
        raise ValueError(f"{text!r} has no host. Write host:port, as in 127.0.0.1:{host}.")
    lowest = 0 if listening else 1
    if not (port.isdecimal() and lowest <= int(port) <= 65535):
        raise ValueError(f"{text!r}: the port must be a number from {lowest} to 65535.")
    return Address(host, int(port))


def resolve(address: Address) -> list[Address]:
    """Every IP address behind the name. Raises ValueError if there is none."""
    try:
        records = socket.getaddrinfo(address.host, address.port, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError) as error:
        raise ValueError(f"the name {address.host} does not resolve ({error})") from None
    return list(dict.fromkeys(Address(str(record[4][0]), address.port) for record in records))


def announce(folder: Path, address: Address) -> Path:
    """The name of an empty file says it all, so no reader can see half an announcement."""
    folder.mkdir(parents=True, exist_ok=True)
    file = folder / f"{address}.node"
    file.touch()
    return file


def announced(folder: Path) -> list[Address]:
    """The latest first, since those are the least likely to be stale."""
    found = []
    for file in folder.glob("*.node"):
        try:
            found.append((-file.stat().st_mtime, parse(file.stem)))
        except (ValueError, FileNotFoundError):
            continue  # Somebody else's file, or its node has just left.
    return [address for _, address in sorted(found)]
