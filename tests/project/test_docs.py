"""The manual's snippets, the docstrings' examples, and the signatures and messages it quotes."""

import ast
import doctest
import inspect
import re
from pathlib import Path

import pytest
import torch
from manual import BLOCK

import lossfleet

ROOT = Path(__file__).parents[2]
# The recipes run one by one, in test_recipes.py.
PAGES = [
    page
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    if BLOCK.search(page.read_text()) and page.name != "recipes.md"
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


def as_the_manual_writes(name, value):
    if isinstance(value, property):
        return name
    parameters = inspect.signature(value).parameters.values()
    bare = [each.replace(annotation=each.empty) for each in parameters if each.name != "self"]
    return name + str(inspect.Signature(bare)).replace("'", '"')


def test_the_api_page_has_every_public_signature_and_error():
    with lossfleet.Fleet(0) as fleet:
        calls = {"loss": fleet.loss(abs), "layer": fleet.layer(abs), "task": fleet.task(abs)}
        kinds = {name: type(each) for name, each in {**calls, "handle": fleet.share(1)}.items()}
    kinds |= {"fleet": lossfleet.Fleet, "pending": lossfleet.Pending}
    exported = {name: getattr(lossfleet, name) for name in lossfleet.__all__}
    errors = {name for name in exported if name.endswith("Error")}
    public = {
        f"lossfleet.{name}": exported[name] for name in exported.keys() - errors - {"Pending"}
    }
    public |= {name: getattr(each, "forward", each) for name, each in calls.items()}
    for owner, kind in {**kinds, "error": lossfleet.SampleError}.items():
        for name in set(dir(kind)) - {*dir(torch.nn.Module), *dir(Exception), "error_type"}:
            if not name.startswith("_"):
                public[f"{owner}.{name}"] = getattr(kind, name)

    page = (ROOT / "docs/api.md").read_text()
    blocks = "".join(re.findall(r"^```py\n(.*?)^```", page, re.DOTALL | re.MULTILINE))
    shown = re.sub(r"\n +", " ", blocks).splitlines()
    assert sorted(shown) == sorted(as_the_manual_writes(*each) for each in public.items())
    assert set(re.findall(r"^[^\w`|]*(\w+Error) ", page, re.MULTILINE)) == errors


def test_troubleshooting_quotes_messages_that_exist():
    texts = [
        node.value
        for folder in ("protocol", "loss_workers", "gpu_side")
        for path in (ROOT / folder).rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Constant) and isinstance(node.value, str)
    ]
    cells = re.findall(r"^\| `(.+?)` \|", (ROOT / "docs/troubleshooting.md").read_text(), re.M)
    quoted = [words for cell in cells for words in cell.split("`, `")]
    assert quoted and [words for words in quoted if not any(words in text for text in texts)] == []
