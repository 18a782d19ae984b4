"""The manual's snippets, the docstrings' examples, and the messages that the manual quotes."""

import ast
import doctest
import re
from pathlib import Path

import pytest
import torch

import lossfleet

ROOT = Path(__file__).parents[2]
BLOCK = re.compile(r"^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)
PAGES = [
    p for p in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))] if BLOCK.search(p.read_text())
]


@pytest.mark.slow
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_snippets_run(page, local, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "snippets", "torch": torch, "lossfleet": lossfleet, "fleet": local}
    for block in BLOCK.findall(page.read_text()):
        exec(compile(block, str(page), "exec"), namespace)
    if namespace["fleet"] is not local:
        namespace["fleet"].close()
    assert local.map(abs, [-1]) == [1]


@pytest.mark.slow
def test_docstring_examples_give_what_they_show(local):
    runner = doctest.DocTestRunner()
    for name in lossfleet.__all__:
        names = {"torch": torch, "lossfleet": lossfleet, "fleet": local}
        for example in doctest.DocTestFinder().find(getattr(lossfleet, name), name, False, names):
            runner.run(example)
    assert runner.tries > 20 and not runner.failures


def test_troubleshooting_quotes_messages_that_exist():
    texts = [
        node.value
        for folder in ("protocol", "loss_workers", "gpu_side")
        for path in (ROOT / folder).rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Constant) and isinstance(node.value, str)
    ]
    quoted = re.findall(r"^\| `(.+?)` \|", (ROOT / "docs/troubleshooting.md").read_text(), re.M)
    assert quoted and [words for words in quoted if not any(words in text for text in texts)] == []
