"""The ``lossfleet`` command."""

import contextlib
import json
import logging
import os
import re
import signal
import socket
import time
import warnings
from collections.abc import Iterator
from pathlib import Path

import click

from ..protocol.errors import FleetError
from ..protocol.machine import system
from ..protocol.machine.cores import default_workers
from ..protocol.module_names import module_names
from ..protocol.network import addresses, keys
from ..protocol.plans import IMPORT_NAME
from .processes.orders import WorkerOptions

_KEY_FILE = click.option(
    "--key-file",
    metavar="FILE",
    help="The key. By default LOSSFLEET_KEY_FILE, else lossfleet/key in your config folder.",
)


@contextlib.contextmanager
def _one_line_errors() -> Iterator[None]:
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda text, *_: click.echo(f"Warning: {text}", err=True)
            yield
    except (FleetError, ValueError, OSError) as error:
        raise click.ClickException(str(error)) from None


@click.group()
@click.version_option(package_name="lossfleet")
def main() -> None:
    """Run per-sample PyTorch losses, layers and tasks on CPU workers."""


@main.command()
@click.option(
    "--listen",
    default=f"127.0.0.1:{addresses.DEFAULT_PORT}",
    metavar="HOST:PORT",
    show_default=True,
    help="Use 0.0.0.0 to admit other machines, and port 0 for a free port.",
)
@click.option("--workers", type=click.IntRange(1), help="By default, the cores over --threads.")
@click.option("--threads", type=click.IntRange(1), default=1, help="Compute threads a worker.")
@_KEY_FILE
@click.option(
    "--only", multiple=True, metavar="MOD:NAME", help="Run only these names, and unpickle nothing."
)
@click.option(
    "--preload", multiple=True, metavar="MOD", help="Import this once, before workers are forked."
)
@click.option("--announce", metavar="DIR", help="A folder where trainers look for this node.")
@click.option("--metrics", metavar="HOST:PORT", help="Serve Prometheus counters, unencrypted.")
@_one_line_errors()
def serve(
    listen: str,
    workers: int | None,
    threads: int,
    key_file: str | None,
    only: tuple[str, ...],
    preload: tuple[str, ...],
    announce: str | None,
    metrics: str | None,
) -> None:
    """Run a node. Whoever holds its key can run code on it.

    SIGTERM or Ctrl-C lets running samples finish, then exits. A second one exits at once.
    """
    from .node.server import Node

    system.fill_standard_descriptors()
    logging.basicConfig(format="%(asctime)s %(message)s")
    for name in only:
        if not re.fullmatch(IMPORT_NAME, name):
            raise ValueError(f"--only {name!r} is not of the form package.module:name.")
    address = addresses.parse(listen, listening=True)
    metrics_address = addresses.parse(metrics, listening=True) if metrics else None
    folder = None if announce is None else addresses.folder(announce)
    path = keys.find(key_file)
    if path == keys.default_path() and not path.exists():
        # Another node on the same home folder may be quicker.
        with contextlib.suppress(FileExistsError):
            keys.create(path)
    signals: list[int] = []
    count = workers or default_workers(threads)
    options = WorkerOptions(count, threads, list(only) or None, module_names("--preload", preload))
    node = Node((address, keys.read(path)), options)
    with contextlib.closing(node):
        node.handle_signals([signal.SIGTERM, signal.SIGINT], signals)
        page = ""
        if metrics_address:
            from .node.metrics import publish

            page = f", metrics at http://{publish(node, metrics_address)}/metrics"
        while not node.ready and not signals:
            node.step()
        count = node.report()["workers"]
        line = f"lossfleet node listening on {node.address} with {count} worker{'s' * (count > 1)}"
        with _announced(folder, node.address):
            if not signals:
                click.echo(line + page)
            while not signals:
                node.step()
        node.drain()
        while not node.drained and len(signals) < 2:
            node.step()


@contextlib.contextmanager
def _announced(folder: Path | None, address: addresses.Address) -> Iterator[None]:
    if folder is None:
        yield
        return
    if address.host in ("0.0.0.0", "::"):
        address = address._replace(host=socket.gethostname())
    try:
        file = addresses.announce(folder, address)
    except OSError as error:
        raise FleetError(
            f"cannot announce in {folder}: {error.strerror}. Give a folder that you can write to."
        ) from None
    try:
        yield
    finally:
        file.unlink(missing_ok=True)


@main.command()
@click.argument("address", nargs=-1)
@_KEY_FILE
@click.option("--json", "as_json", is_flag=True, help="Print a JSON list, on one line.")
@click.option("--watch", is_flag=True, help="Ask again every second, until Ctrl-C.")
@_one_line_errors()
def status(address: tuple[str, ...], key_file: str | None, as_json: bool, watch: bool) -> None:
    """Show nodes' workers, load, rates and restarts. Fails if one does not answer.

    An ADDRESS is HOST:PORT or dir:PATH; by default, LOSSFLEET_ADDRESS.
    """
    from rich.console import Console

    from .node.status import problems, survey, table

    sources, key = addresses.parse_all(address), keys.read(keys.find(key_file))
    console, failed = Console(), True
    if not console.is_terminal:
        console.width = 200
    with contextlib.suppress(KeyboardInterrupt):
        while True:
            entries = survey(sources, key)
            failed = bool(problems(entries))
            if as_json:
                click.echo(json.dumps(entries))
            else:
                if watch:
                    console.clear()
                console.print(table(entries))
                for problem in problems(entries):
                    console.print(problem, soft_wrap=True)
            if not watch:
                break
            time.sleep(1)
    raise SystemExit(int(failed))


@main.command()
@click.argument("file", required=False)
@_one_line_errors()
def keygen(file: str | None) -> None:
    """Write a new key that only you can read. An existing file is never overwritten."""
    path = keys.find(file)
    try:
        keys.create(path)
    except FileExistsError:
        if not os.path.lexists(path):
            raise
        raise ValueError(f"{path} already exists, and a key is never overwritten.") from None
    click.echo(f"wrote a new key to {path}")
