"""What a call sees of the user's code, and how little of it travels."""

import dataclasses
import enum
import functools
import importlib
import os
import sys
import textwrap
import threading
import time

import numba
import numpy as np
import pytest
import scipy.special
import scripts
import torch
from plain import assert_same, leaf, loop

from lossfleet import Fleet, SampleError

SCALE = 2.0
TABLE = np.arange(3.0)
LOCK = threading.Lock()


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return torch.from_numpy(x.detach().numpy() ** 3).sum()

    @staticmethod
    def backward(ctx, weight):
        return 3 * ctx.saved_tensors[0] ** 2 * weight


class Mode(enum.Enum):
    PLAIN = 1
    SCALED = 2


@dataclasses.dataclass(frozen=True, slots=True)
class Settings:
    mode: Mode

    def factor(self):
        return SCALE if self.mode is Mode.SCALED else 1.0


@functools.cache
def fibonacci(n):
    return n if n < 2 else fibonacci(n - 1) + fibonacci(n - 2)


@torch.enable_grad()
def decorated(x):
    return x.sum() * fibonacci(10) * scipy.special.gamma(4)


@numba.njit
def compiled(x):
    return (x * x).sum(), 2 * x


class Planet(enum.Enum):
    EARTH = (6.0, 2.0)

    def __init__(self, mass, radius):
        self.gravity = mass / radius**2


class Disc:
    @functools.cached_property
    def area(self):
        return 3.0


@functools.singledispatch
def total(x):
    return x.sum()


@total.register
def _(x: list):
    return sum(map(total, x))


@numba.experimental.jitclass([("gain", numba.float64)])
class Amplifier:
    def __init__(self, gain):
        self.gain = gain


@pytest.fixture
def project(tmp_path, monkeypatch):
    """Writes modules that only the trainer can import."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    before = set(sys.modules)

    def write(**files):
        for name, text in files.items():
            path = tmp_path / f"{name.replace('__', '/', 1)}.py"
            path.parent.mkdir(exist_ok=True)
            path.write_text(textwrap.dedent(text))
        importlib.invalidate_caches()

    yield write
    for name in set(sys.modules) - before:
        if name.startswith("own_"):
            del sys.modules[name]


@pytest.mark.parametrize(
    "fn",
    [Cube.apply, decorated, functools.partial(torch.dist, torch.ones(3)), torch.Tensor.norm],
    ids=["Function.apply", "decorated", "partial", "method"],
)
def test_every_kind_of_callable_runs(fleet, fn):
    x = leaf(4, 3)
    assert_same(fleet.loss(fn)(x), loop(fn, x).mean(), [x])


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: x.sum() * Planet.EARTH.gravity,
        lambda x: x.sum() * Disc().area,
        lambda x: total([x, [x]]),
        lambda x: x.sum() * Amplifier(2.0).gain,
    ],
    ids=["enum attributes", "cached_property", "singledispatch", "jitclass"],
)
def test_what_cloudpickle_loses_or_refuses_travels(fleet, fn):
    x = leaf(4, 3)
    assert_same(fleet.loss(fn)(x), loop(fn, x).mean(), [x])


@pytest.mark.filterwarnings("ignore:.*torch.jit.*deprecated")
def test_a_torchscript_function_travels(fleet):
    @torch.jit.script
    def fn(x, power: int = 2):
        return x.pow(power).sum()

    x = leaf(4, 3)
    assert_same(fleet.loss(fn)(x, power=3), loop(fn, x, power=3).mean(), [x])


def test_a_ufunc_that_a_script_imported_by_name_travels():
    script = """
        from types import SimpleNamespace
        from scipy.special import expit
        import lossfleet

        with lossfleet.Fleet(1) as fleet:
            assert fleet.map(lambda x: expit(x), [0.0]) == [0.5]
            assert fleet.map(expit, [0.0]) == [0.5]
            assert fleet.map(lambda link: link(0.0), [expit]) == [0.5]
            assert fleet.map(lambda own: own.link(0.0), [SimpleNamespace(link=expit)]) == [0.5]
        print("agreed")
    """
    assert scripts.output(script) == "agreed\n"


def test_c_code_can_import_when_a_mirrored_module_calls_it():
    def year(text):
        return time.strptime(text, "%Y").tm_year  # imports _strptime from C

    with Fleet(1) as fresh:
        assert fresh.map(year, ["1999"]) == [1999]


def test_deleted_attributes_are_gone_on_the_workers_too(fleet, project):
    project(own_flags="fast = True\nclass Flags:\n    fast = True")
    flags = importlib.import_module("own_flags")
    task = fleet.task(lambda _: (hasattr(flags, "fast"), hasattr(flags.Flags, "fast")))
    assert set(task(range(8))) == {(True, True)}
    del flags.fast, flags.Flags.fast
    assert set(task(range(8))) == {(False, False)}


def test_each_call_sees_current_globals_and_captured_values(fleet, monkeypatch):
    offset, table = 0, TABLE.copy()
    monkeypatch.setitem(globals(), "TABLE", table)
    task = fleet.task(lambda i: float(SCALE * TABLE[i] + offset))
    for scale, offset, entry in [(2.0, 0, 1.0), (3.0, 0, 1.0), (3.0, 5, 1.0), (2.0, 0, 7.0)] * 2:
        monkeypatch.setitem(globals(), "SCALE", scale)
        table[1] = entry
        assert task([1, 1, 1]) == [scale * entry + offset] * 3


def test_calls_in_flight_keep_their_own_globals(fleet, monkeypatch):
    task, pending = fleet.task(lambda settings: settings.factor()), []
    for scale in (1.0, 2.0, 1.0, 3.0):
        monkeypatch.setitem(globals(), "SCALE", scale)
        pending.append(task.submit([Settings(Mode.SCALED)] * 20))
    assert [set(each.result()) for each in pending] == [{1.0}, {2.0}, {1.0}, {3.0}]


def test_classes_are_the_same_in_samples_keywords_and_handles(fleet, monkeypatch):
    def fn(own, given, constant):
        return own == given == constant, isinstance(constant, Settings), constant.factor()

    settings = Settings(Mode.SCALED)
    handle = fleet.share(settings)
    monkeypatch.setitem(globals(), "SCALE", 9.0)
    assert fleet.map(fn, [settings] * 2, given=settings, constant=handle) == [(True, True, 9.0)] * 2
    assert Settings.factor.__globals__ is globals()


def test_own_modules_travel_with_their_current_attributes(fleet, project):
    project(
        own_pkg____init__="",
        own_pkg__config="import threading\nGAIN = 2\nlock = threading.Lock()",
        own_pkg__late="def bump(x): return x + 1",
        own_pkg__losses="""
            from . import config

            def apply(x):
                from .late import bump
                import own_pkg.late
                return own_pkg.late.bump(bump(x)) * config.GAIN
        """,
    )
    losses = importlib.import_module("own_pkg.losses")
    assert fleet.map(losses.apply, [1, 2]) == [6, 8]
    losses.config.GAIN = 10
    assert fleet.map(lambda x: losses.apply(x), [1, 2]) == [30, 40]


def test_a_reloaded_module_takes_effect(fleet, project):
    project(own_edit="def f(x): return x + 1")
    module = importlib.import_module("own_edit")
    task = fleet.task(lambda x: module.f(x))
    assert task([1]) == [2]
    project(own_edit="def f(x): return x + 100")
    assert task([1]) == [2]
    importlib.reload(module)
    assert task([1]) == [101]


def test_attributes_chosen_by_name_at_run_time_travel(fleet, project):
    project(own_table="import threading\nlock = threading.Lock()\ndef twice(x): return 2 * x")
    table = importlib.import_module("own_table")
    assert fleet.map(lambda name: getattr(table, name)(4), ["tw" + "ice"]) == [8]
    with pytest.raises(SampleError, match=r"no attribute 'lock' on the worker.*per_worker"):
        fleet.map(lambda _: table.lock, [0])


def test_a_trainable_attribute_of_an_own_module_gets_its_gradient(fleet, project):
    project(own_weights="import torch\nw = torch.ones(3, dtype=torch.float64, requires_grad=True)")

    def fn(x):
        import own_weights

        return (x * own_weights.w).square().sum()

    x = leaf(4, 3)
    ours = fleet.loss(fn)(x)
    assert_same(ours, loop(fn, x).mean(), [x, sys.modules["own_weights"].w])


def test_local_workers_follow_the_import_path_and_working_folder(
    local, project, tmp_path, monkeypatch
):
    project(own_named="import os\ndef where(_): return os.getcwd()")
    monkeypatch.chdir(tmp_path)
    assert local.map("own_named:where", [0]) == [os.getcwd()]
    assert "own_named" not in sys.modules


def test_a_name_that_cannot_be_imported_says_so(fleet):
    with pytest.raises(SampleError, match="No module named 'nowhere'"):
        fleet.task("nowhere:fn", on_error="skip")(range(4))


def test_an_unpicklable_global_is_named(local):
    def guarded(x):
        with LOCK:
            return x

    with pytest.raises(TypeError, match=r"fn \(through `LOCK` in .*guarded\).*per_worker"):
        local.map(lambda x: guarded(x), [1])


@pytest.mark.slow
def test_numba_compiles_once_a_worker(fleet):
    x = leaf(6, 3)
    assert_same(fleet.loss(compiled, grad="returned", numpy=True)(x), x.square().sum(1).mean(), [x])
    seen = set()
    for step in range(4):

        def identity(row, step=step):
            compiled(row)
            return os.getpid(), id(compiled), sum(compiled.stats.cache_misses.values())

        seen.update(fleet.task(identity, numpy=True)(x))
    assert len(seen) == len({pid for pid, *_ in seen})
    assert {compilations for *_, compilations in seen} == {1}


class CountsItsLoads:
    def __init__(self):
        self.token = None

    def __setstate__(self, state):
        self.token = os.urandom(8)

    def __call__(self, x, gain, weights):
        return os.getpid(), self.token


def test_code_loads_once_while_numbers_and_tensors_change(fleet):
    task, seen = fleet.task(CountsItsLoads()), set()
    for step in range(5):
        seen.update(task(range(8), gain=step / 2, weights=[torch.rand(3), step]))
    assert len(seen) == len({pid for pid, _ in seen})


@pytest.mark.parametrize("kind", ["local", "remote"])
def test_only_what_changed_travels_again(request, kind):
    fleet = request.getfixturevalue(kind)
    big, small, numbers = torch.rand(500_000), torch.rand(10), list(range(100_000))
    task = fleet.task(lambda i, numbers: float(big[i] + small[i]) + numbers[i])

    def sent():
        before = fleet.stats()["bytes_sent"]
        expected = [float(big[i] + small[i]) + i for i in range(8)]
        assert task(range(8), numbers=numbers) == expected
        return fleet.stats()["bytes_sent"] - before

    assert big.nbytes < sent() < 1.5 * big.nbytes
    small.data += 1
    assert sent() < 20_000
    big.data[3] = 5
    assert big.nbytes < sent() < 1.1 * big.nbytes
