"""Results as Markdown tables, and as JSON with the versions and hardware behind them."""

import dataclasses
import importlib.metadata
import itertools
import json
import os
import platform
import re
from pathlib import Path

import psutil
import torch

from .results import Figure, Options, Result, Timing

PACKAGES = ("lossfleet", "torch", "numpy", "pyzmq", "numba", "joblib", "ray", "distributed")


def markdown(suite: str, results: list[Result]) -> str:
    parts = [f"## {suite}", "\n".join(f"- **{r.name}**: {r.description}" for r in results)]
    # Results that begin with the same column share a table.
    for _, group in itertools.groupby(results, lambda r: next(iter(r.timings), None)):
        timed = list(group)
        if columns := list(dict.fromkeys(name for r in timed for name in r.timings)):
            medians = [[r.name, *(_median(r.timings.get(c)) for c in columns)] for r in timed]
            parts.append(_table(["Median ms", *columns], medians))
    figures = [[r.name, *_cells(figure)] for r in results for figure in r.figures]
    parts.append(_table(["Workload", "Measure", "Result", "Target", "Met"], figures))
    return "\n\n".join(parts) + "\n"


def write_json(path: Path, options: Options, suites: dict[str, list[Result]]) -> None:
    document = {
        "versions": _versions(),
        "hardware": _hardware(),
        "options": {**dataclasses.asdict(options), "threads": torch.get_num_threads()},
        "suites": {suite: [_plain(r) for r in results] for suite, results in suites.items()},
    }
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(document, indent=1) + "\n")


def _plain(result: Result) -> dict[str, object]:
    figures = [{**dataclasses.asdict(figure), "met": figure.met} for figure in result.figures]
    return {**dataclasses.asdict(result), "figures": figures}


def _versions() -> dict[str, str | None]:
    versions: dict[str, str | None] = {"python": platform.python_version()}
    for package in PACKAGES:
        try:
            versions[package] = importlib.metadata.version(package)
        except importlib.metadata.PackageNotFoundError:
            versions[package] = None
    return versions


def _hardware() -> dict[str, object]:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return {
        "system": f"{platform.system()} {platform.machine()}",
        "cpu": model[1] if model else platform.machine(),
        "cores": len(os.sched_getaffinity(0)),
        "memory_gib": round(psutil.virtual_memory().total / 2**30),
        "gpu": torch.cuda.get_device_name() if torch.cuda.is_available() else None,
    }


def _cells(figure: Figure) -> list[str]:
    unit = figure.unit if figure.unit in ("x", "%") else f" {figure.unit}"
    bounds = {"at least": figure.at_least, "at most": figure.at_most}
    return [
        figure.measure,
        "not measured" if figure.value is None else _number(figure.value) + unit,
        ", ".join(f"{word} {at:g}{unit}" for word, at in bounds.items() if at is not None),
        {True: "yes", False: "**no**", None: ""}[figure.met],
    ]


def _median(timing: Timing | None) -> str:
    return _number(timing.median_ms) if timing else ""


def _number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.{1 if abs(value) >= 20 else 2}f}"


def _table(header: list[str], rows: list[list[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    lines = [header, ["-" * width for width in widths], *rows]
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)
