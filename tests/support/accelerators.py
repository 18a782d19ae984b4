"""A pytest plugin that runs the tests which take the `accelerator` fixture on each kind of device.

    def test_a_copy_is_awaited(accelerator, local):
        x = torch.ones(4, 3, device=accelerator.device)
        accelerator.keep_busy()
        with accelerator.counting() as counts:
            assert local.loss(torch.sum)(x + 1).item() == 6
        assert counts.copies_up == 1

`pytest --accelerator=sim` runs those tests alone on a simulated device, and `--accelerator=cuda`
on a GPU. A process has only one accelerator, so without the option each runs in a pytest of its
own, as one slow test.

The simulated device has real tensors, autograd threads, streams, events and pinned memory, through
`torch.accelerator`, `torch.Stream` and `torch.Event`. It has no convolution or sparse tensors,
autocasts `linear` alone, and draws from the CPU's generator.
"""

import contextlib
import ctypes
import re
import shutil
import subprocess
import sys
import types

import pytest
import simulated_device
import torch

COUNTERS = ("copies_down", "copies_up", "waits", "races", "strays")
_TAKES_THE_FIXTURE = re.compile(r"[(,]\s*accelerator\s*[,)]")


class Simulated:
    def __init__(self):
        self._library = simulated_device.register()
        self.device = torch.device("sim", 0)

    @staticmethod
    def lacks():
        return None if sys.platform == "linux" and shutil.which("g++") else "Linux and g++"

    def keep_busy(self, seconds=0.2):
        """Holds up the current stream until something waits for it.

        Meanwhile its copies to pinned memory do not arrive, and other streams read NaN from what
        it writes. `query()` is false for `seconds`.
        """
        self._library.sim_keep_busy(int(1000 * seconds))

    @contextlib.contextmanager
    def counting(self):
        """At its end, has the `copies_down`, `copies_up`, `waits`, `races` and `strays`.

        A wait is anything that would block the host on a busy device. A race is a read from the
        wrong stream, or a change to pinned memory that is being sent; one that no block has counted
        fails the test. A stray is an event that was released while another device was selected.
        """
        counts, before = types.SimpleNamespace(), {n: self._counter(n).value for n in COUNTERS}
        yield counts
        vars(counts).update({n: self._counter(n).value - before[n] for n in COUNTERS})
        self._counter("races").value = before["races"]

    def without_float64(self):
        """Within it, the device refuses float64 and complex128 with `TypeError`, like MPS."""
        return self._switch("without_float64")

    def capturing(self):
        """Within it, every stream says that it is capturing a graph."""
        return self._switch("capturing")

    def settle(self):
        for index in range(torch.accelerator.device_count()):
            torch.accelerator.synchronize(index)
        races, self._counter("races").value = self._counter("races").value, 0
        assert not races, "memory was used before a stream had finished with it"

    def _counter(self, name):
        return ctypes.c_long.in_dll(self._library, f"sim_{name}")

    @contextlib.contextmanager
    def _switch(self, name):
        switch = ctypes.c_bool.in_dll(self._library, f"sim_{name}")
        switch.value = True
        try:
            yield
        finally:
            switch.value = False


class Cuda:
    """The same methods. Those that a GPU cannot offer skip the rest of the test."""

    device = torch.device("cuda", 0)

    @staticmethod
    def lacks():
        return None if torch.cuda.is_available() else "a GPU that torch can use"

    def keep_busy(self, seconds=0.2):
        torch.cuda._sleep(int(2e9 * seconds))

    def counting(self):
        pytest.skip("only the simulated device counts")

    def without_float64(self):
        pytest.skip("CUDA has float64")

    def capturing(self):
        return torch.cuda.graph(torch.cuda.CUDAGraph())

    def settle(self):
        torch.cuda.synchronize()


KINDS = {"sim": Simulated, "cuda": Cuda}
CHOSEN = pytest.StashKey()


class InItsOwnProcess(pytest.Item):
    """Stands for all the selected tests of devices, on the kind that is its name."""

    def __init__(self, *, tests, **options):
        super().__init__(**options)
        self._tests = tests
        self.add_marker(pytest.mark.timeout(900))
        if lacking := KINDS[self.name].lacks():
            self.add_marker(pytest.mark.skip(reason=f"needs {lacking}"))

    def runtest(self):
        command = [sys.executable, "-m", "pytest", f"--accelerator={self.name}", *self._tests]
        if subprocess.run(command, cwd=self.config.rootpath).returncode:
            pytest.fail(f"see the output of pytest --accelerator={self.name}", pytrace=False)

    def reportinfo(self):
        return __file__, 0, f"--accelerator={self.name}"


def pytest_addoption(parser):
    parser.addoption("--accelerator", choices=KINDS, help="run only the tests of devices, on this")


def pytest_configure(config):
    if name := config.getoption("accelerator"):
        if lacking := KINDS[name].lacks():
            raise pytest.UsageError(f"--accelerator={name} needs {lacking}")
        config.stash[CHOSEN] = KINDS[name]()


def pytest_ignore_collect(collection_path, config):
    """The files of other tests import packages that a GPU's machine need not have."""
    is_test_file = CHOSEN in config.stash and collection_path.match("test_*.py")
    if is_test_file and not _TAKES_THE_FIXTURE.search(collection_path.read_text()):
        return True
    return None


@pytest.hookimpl(wrapper=True)
def pytest_collection_modifyitems(session, config, items):
    on_device = {item for item in items if "accelerator" in getattr(item, "fixturenames", ())}
    for item in on_device:
        item.add_marker(pytest.mark.slow)
    # Here `-k` and `-m` make their selection.
    yield
    selected = [item for item in items if item in on_device]
    if CHOSEN in config.stash:
        items[:] = selected
    elif selected:
        tests = [item.nodeid for item in selected]
        items[:] = [item for item in items if item not in on_device] + [
            InItsOwnProcess.from_parent(session, name=name, nodeid=f"devices::{name}", tests=tests)
            for name in KINDS
        ]


@pytest.fixture
def accelerator(request):
    chosen = request.config.stash[CHOSEN]
    yield chosen
    chosen.settle()
