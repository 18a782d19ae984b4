"""Who may import whom. Imports for typing, and those inside functions, count too."""

import ast
import graphlib
import importlib.util
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
# From the top down. A side imports only its own lower rows, and the protocol.
ROWS = {
    "gpu_side": ["", "check", "autograd", "client", "inputs"],
    "loss_workers": ["", "node", "processes", "evaluate", "tape"],
    "protocol": [""],
}
FILES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for side in ROWS
    for path in (ROOT / side).rglob("*.py")
}


def imported_by(module):
    path = FILES[module]
    package = ".".join(["lossfleet", *path.relative_to(ROOT).parent.parts])
    names = set()
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            names |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            inner = {f"{base}.{alias.name}" for alias in node.names}
            modules = {name for name in inner if name.removeprefix("lossfleet.") in FILES}
            names |= modules if modules == inner else modules | {base}
    return {name.removeprefix("lossfleet.") for name in names if name.startswith("lossfleet.")}


IMPORTS = {module: imported_by(module) for module in FILES}


def place(module):
    side, *folders = FILES[module].relative_to(ROOT).parent.parts
    # The protocol is one row, whatever its folders.
    return side, ROWS[side].index(folders[0] if folders and side != "protocol" else "")


def test_no_module_imports_itself_through_others():
    assert len(list(graphlib.TopologicalSorter(IMPORTS).static_order())) == len(FILES) > 80


def test_a_row_imports_only_the_rows_below_it():
    pairs = [(module, other) for module, others in IMPORTS.items() for other in others]
    within = [pair for pair in pairs if place(pair[0])[0] == place(pair[1])[0]]
    assert within and [pair for pair in within if place(pair[0]) > place(pair[1])] == []


def test_the_sides_meet_in_the_protocol_and_in_one_file():
    crossings = {
        (module, place(other)[0])
        for module, others in IMPORTS.items()
        for other in others
        if place(other)[0] not in (place(module)[0], "protocol")
    }
    assert crossings == {("gpu_side.client.inline", "loss_workers")}


def test_the_protocol_and_the_node_load_without_torch():
    names = [name for name in FILES if name.startswith(("protocol", "loss_workers.node"))]
    modules = ", ".join(f"lossfleet.{name}" for name in names)
    script = f"import sys, {modules}; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "False\n"
