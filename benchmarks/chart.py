"""Draw the README's chart: ``python -m benchmarks.chart JSON PNG``."""

import argparse
import json
import math
import textwrap
from pathlib import Path
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure

SHOWN = (
    *("compiled-reservoir", "compiled-ode", "compiled-crf"),
    *("uneven-sequences", "large", "demo-few"),
)
LABELS = {
    "lossfleet": "lossfleet",
    "lossfleet, no option": "no option",
    "vectorize": "vectorize=True",
    "vmap": "torch.vmap",
    "pool": "Pool",
    "rpc": "torch RPC",
    "ray": "Ray actors",
    "joblib": "joblib",
    "dask": "Dask",
    "threads": "threads",
    "loop": "plain loop",
}
COLOURS = {"lossfleet": "#d9531e", "loop": "#4d5660"}
COLOURS |= dict.fromkeys(("lossfleet, no option", "vectorize"), "#eda98c")
PEER, INK, FAINT = "#b4bcc6", "#1f2328", "#656d76"


def draw(document: dict[str, Any]) -> Figure:
    results = {result["name"]: result for suite in document["suites"].values() for result in suite}
    timed = [name for name, result in results.items() if result["timings"]]
    names = [name for name in SHOWN if name in timed] or timed
    if not names:
        raise ValueError("it holds no timings")
    columns = min(3, len(names))
    rows = math.ceil(len(names) / columns)
    figure = Figure(figsize=(max(8, 3.8 * columns), 2.9 * rows + 0.7), layout="constrained")
    for index, name in enumerate(names, 1):
        _panel(figure.add_subplot(rows, columns, index), results[name])

    options, hardware = document["options"], document["hardware"]
    title = "Milliseconds for forward plus backward: shorter is better"
    figure.suptitle("A quick run: these figures mean nothing" if options["quick"] else title)
    figure.supxlabel(
        f"Medians; {options['workers']} workers, unless stated, on {hardware['cores']} cores "
        f"({hardware['cpu']}). Dashed: the ceiling, bare processes that send nothing.",
        fontsize=9,
        color=FAINT,
    )
    return figure


def _panel(axes: Axes, result: dict[str, Any]) -> None:
    timings = dict(result["timings"])
    if variants := [timings.pop(name) for name in ("rpc", "rpc-uv") if name in timings]:
        timings["rpc"] = min(variants, key=lambda timing: timing["median_ms"])
    order = sorted(LABELS.keys() & timings.keys(), key=lambda name: -timings[name]["median_ms"])
    ceiling = timings.get("ceiling", {}).get("median_ms", 0)
    for row, name in enumerate(order):
        median = timings[name]["median_ms"]
        axes.barh(row, median, 0.72, color=COLOURS.get(name, PEER))
        text = f"{median:,.{0 if median >= 20 else 1}f}"
        place = {"xytext": (4, 0), "textcoords": "offset points", "va": "center"}
        axes.annotate(text, (max(median, ceiling), row), fontsize=9, **place)
    if ceiling:
        axes.axvline(ceiling, color=INK, linestyle="--", linewidth=0.8)
    axes.set_yticks(range(len(order)), [LABELS[name] for name in order], fontsize=9)
    axes.set_xticks([])
    axes.set_xlim(0, 1.2 * max(timing["median_ms"] for timing in timings.values()))
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)
    axes.set_title(result["name"], loc="left", fontweight="bold", fontsize=11, pad=26)
    description = textwrap.fill(result["description"], 42)
    axes.text(0, 1.02, description, transform=axes.transAxes, fontsize=8, color=FAINT)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.chart", description=__doc__)
    parser.add_argument("json", type=Path, help="what `python -m benchmarks` wrote")
    parser.add_argument("png", type=Path)
    args = parser.parse_args()
    try:
        figure = draw(json.loads(args.json.read_text()))
    except (OSError, ValueError) as error:
        parser.error(f"cannot draw {args.json}: {error}")
    args.png.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(args.png, dpi=140)


if __name__ == "__main__":
    main()
