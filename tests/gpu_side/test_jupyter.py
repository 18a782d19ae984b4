"""A fleet in a real Jupyter kernel."""

import ast

import psutil
import pytest
from jupyter_client import KernelManager
from mishaps import running, until

pytestmark = pytest.mark.integration


class Notebook:
    def __init__(self, manager, client):
        self.manager, self.client = manager, client
        self._cell_id = None

    def start(self, cell):
        out = {"out": "globals().get('out')"}
        self._cell_id = self.client.execute(cell, user_expressions=out)

    def reply(self):
        """To the last cell. A kernel that was slow to start first answers repeated greetings."""
        while True:
            message = self.client.get_shell_msg(timeout=120)
            if message["parent_header"]["msg_id"] == self._cell_id:
                return message["content"]

    def run(self, cell):
        """What the cell left in `out`."""
        self.start(cell)
        reply = self.reply()
        assert reply["status"] == "ok", "\n".join(reply["traceback"])
        return ast.literal_eval(reply["user_expressions"]["out"]["data"]["text/plain"])

    def descendants(self):
        return psutil.Process(self.run("out = os.getpid()")).children(recursive=True)


@pytest.fixture(scope="module")
def notebook(tmp_path_factory):
    folder = tmp_path_factory.mktemp("kernel")
    with pytest.MonkeyPatch.context() as patch:
        for name in ("IPYTHONDIR", "JUPYTER_DATA_DIR"):
            patch.setenv(name, str(folder))
        manager = KernelManager(transport="ipc", connection_file=str(folder / "k.json"))
        manager.start_kernel(cwd=folder)
        client = manager.client()
        try:
            client.start_channels()
            client.wait_for_ready(120)
            yield Notebook(manager, client)
        finally:
            client.stop_channels()
            manager.shutdown_kernel(now=True)


@pytest.fixture
def cells(notebook):
    notebook.run("import os, pathlib, time, torch, lossfleet")
    notebook.run("fleet = globals().get('fleet') or lossfleet.Fleet(2)")
    return notebook


def test_each_call_sees_the_cells_as_they_now_are(cells):
    step = """
x = torch.tensor([1.0, 2.0], requires_grad=True)
losses = criterion(x), sum(map(criterion.fn, x))
out = [torch.autograd.grad(loss, x)[0].tolist() for loss in losses]
"""
    for cell, gradient in [
        ("criterion = fleet.loss(lambda x: gain * shape(x), reduction='sum')", None),
        ("gain = 1\ndef shape(x): return x**2", [2, 4]),
        ("def shape(x): return x**3", [3, 12]),
        ("gain = 10", [30, 120]),
        ("class Shape(torch.nn.Module):\n def forward(self, x): return -x", None),
        ("shape = Shape()", [-10, -10]),
        ("class Shape(torch.nn.Module):\n def forward(self, x): return 2 * x", [-10, -10]),
        ("shape = Shape()", [20, 20]),
    ]:
        cells.run(cell)
        assert gradient is None or cells.run(step) == [gradient] * 2


def test_error_shows_the_line_of_the_cell(cells):
    cells.run("def broken(x):\n    return 1 / x  # the culprit")
    cells.start("fleet.map(broken, [1, 0])")
    reply = cells.reply()
    assert reply["ename"] == "SampleError"
    assert "sample 1" in reply["evalue"] and "line 2, in broken" in reply["evalue"]


def test_interrupt_stops_the_call_and_the_fleet_goes_on(cells, tmp_path):
    cells.run("def forever(path):\n    pathlib.Path(path).touch()\n    time.sleep(3600)")
    cells.start(f"fleet.map(forever, [{str(tmp_path / 'began')!r}] * 4)")
    until((tmp_path / "began").exists)
    cells.manager.interrupt_kernel()
    assert cells.reply()["ename"] == "KeyboardInterrupt"
    assert cells.run("out = fleet.map(abs, [-1, -2, -3])") == [1, 2, 3]


@pytest.mark.parametrize("killed", [False, True])
def test_restart_leaves_no_worker(cells, killed):
    workers = cells.run("out = fleet.map(lambda _: os.getpid(), range(8))")
    cells.run("pending = fleet.task(time.sleep).submit([3600])")
    processes = cells.descendants()
    assert {process.pid for process in processes}.issuperset(workers)
    cells.manager.restart_kernel(now=killed)
    cells.client.wait_for_ready(120)
    until(lambda: not any(running(process.pid) for process in processes))
