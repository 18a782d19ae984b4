"""Runs the `python` blocks of a section of the manual, so that each program is kept only there."""

import re
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch

import lossfleet

DOCS = Path(__file__).parents[2] / "docs"
BLOCK = re.compile(r"^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)


def sections(page):
    """The text under each second-level heading of a page."""
    parts = (DOCS / page).read_text().split("\n## ")[1:]
    return dict(part.split("\n", 1) for part in parts)


def run(heading, fleet, page="recipes.md"):
    """Returns the section's variables. It starts with those that open the page of recipes."""
    names = {"__name__": "recipe", "np": np, "torch": torch, "F": torch.nn.functional}
    names |= {"lossfleet": lossfleet, "fleet": fleet}
    for block in BLOCK.findall(sections(page)[heading]):
        exec(compile(block, f"{page}: {heading}", "exec"), names)
    return SimpleNamespace(**names)
