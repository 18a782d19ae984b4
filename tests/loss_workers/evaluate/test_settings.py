"""Process-wide settings follow the trainer, and an initializer does the rest."""

import contextlib
import decimal
import functools
import importlib
import logging
import os
import pickle
import signal
import sys
import warnings

import mpmath
import numpy as np
import pytest
import torch
from nodes import serving

import lossfleet
from lossfleet import Fleet, SampleError


@contextlib.contextmanager
def changed(read, write, value):
    before = read()
    write(value)
    try:
        yield
    finally:
        write(before)


def overflow(_):
    try:
        with warnings.catch_warnings(action="ignore"):
            return str(np.exp(np.float64(1e4)))
    except FloatingPointError:
        return "raised"


def singular(_):
    try:
        warnings.warn("singular matrix", RuntimeWarning, stacklevel=1)
    except RuntimeWarning:
        return "fallback"


def level(_=None):
    return logging.getLogger("solver.steps").getEffectiveLevel()


SETTINGS = {
    "numpy": (lambda: np.errstate(over="raise"), overflow),
    "warnings": (lambda: warnings.catch_warnings(action="error"), singular),
    "decimal": (lambda: decimal.localcontext(prec=50), lambda _: str(decimal.Decimal(1) / 3)),
    "mpmath": (lambda: mpmath.workdps(40), lambda _: str(mpmath.mpf(1) / 3)),
    "recursion": (
        lambda: changed(sys.getrecursionlimit, sys.setrecursionlimit, 4321),
        lambda _: sys.getrecursionlimit(),
    ),
    "logging": (lambda: changed(int, logging.getLogger("solver").setLevel, 5), level),
}


@pytest.mark.filterwarnings("ignore:singular")
@pytest.mark.parametrize("name", SETTINGS)
def test_a_setting_follows_the_trainer_there_and_back(fleet, name):
    setting, fn = SETTINGS[name]
    seen = set()
    for context in [contextlib.nullcontext, setting] * 2:
        with context():
            assert fleet.map(fn, range(4)) == [fn(0)] * 4
            seen.add(fn(0))
    assert len(seen) == 2


@pytest.mark.slow
def test_a_library_that_fn_imports_as_it_runs_has_the_trainers_configuration():
    jax, sklearn = importlib.import_module("jax"), importlib.import_module("sklearn")

    def fn(_):
        import jax.numpy
        import sklearn

        return str(jax.numpy.result_type(1.0)), sklearn.get_config()["assume_finite"]

    with Fleet(1) as fleet:
        with jax.enable_x64(True), sklearn.config_context(assume_finite=True):
            assert fleet.map(lambda _: {"jax", "sklearn"} & {*sys.modules} or 0, [0]) == [0]
            assert fleet.map(fn, [0]) == [fn(0)] == [("float64", True)]
        assert fleet.map(fn, [0]) == [fn(0)] == [("float32", False)]


def test_only_local_workers_follow_the_environment(local, remote, monkeypatch):
    names = ["SOLVER_STEPS", "CUDA_VISIBLE_DEVICES", "OMP_NUM_THREADS"]
    for name in names:
        monkeypatch.setenv(name, "9")
    assert local.map(os.getenv, names) == ["9", "", "1"]
    assert remote.map(os.getenv, names) == [None, "", "1"]
    monkeypatch.delenv("SOLVER_STEPS")
    assert local.map(os.getenv, names) == [None, "", "1"]


def test_what_a_sample_changes_is_gone_at_the_next_call(fleet, tmp_path):
    def state(_):
        return os.getcwd(), os.getenv("LEFT"), np.geterr(), level(), str(torch.ones(1).dtype)

    def meddle(folder):
        os.chdir(folder)
        os.environ["LEFT"] = "over"
        np.seterr(all="ignore")
        logging.getLogger("solver").setLevel(1)
        torch.set_default_dtype(torch.float64)
        warnings.simplefilter("ignore")
        raise ValueError("no convergence")

    here, there = state(0), fleet.map(state, range(8))
    for _ in range(3):
        with pytest.raises(SampleError, match="no convergence"):
            fleet.map(meddle, [str(tmp_path)] * 8)
    assert (state(0), fleet.map(state, range(8))) == (here, there)
    with pytest.warns(RuntimeWarning, match="singular"):
        fleet.map(singular, [0])


def test_a_package_that_changes_settings_as_it_loads_does_not_override(
    local, tmp_path, monkeypatch
):
    (folder := tmp_path / "site-packages").mkdir()
    (folder / "wants_doubles.py").write_text(
        "import decimal, torch\n"
        "torch.set_default_dtype(torch.float64)\n"
        "decimal.getcontext().prec = 5\n"
        "def state(_): return str(torch.ones(1).dtype), decimal.getcontext().prec"
    )
    monkeypatch.syspath_prepend(folder)
    with (
        decimal.localcontext(),
        changed(torch.get_default_dtype, torch.set_default_dtype, torch.float32),
    ):
        state = importlib.import_module("wants_doubles").state
    assert set(local.map(state, range(8))) == {state(0)} == {("torch.float32", 28)}


class Diverged(RuntimeWarning):
    def __init__(self, step, of):
        super().__init__(f"at {step} of {of}")


def test_a_warning_that_a_filter_makes_an_error_is_that_samples_error(fleet):
    def fn(n):
        warnings.warn("tolerable", RuntimeWarning, stacklevel=1)
        if n == 2:
            warnings.warn(Diverged(n, 4), stacklevel=1)

    with warnings.catch_warnings(action="error", category=RuntimeWarning):
        warnings.filterwarnings("ignore", "tolerable")
        with pytest.raises(Diverged, match="at 2 of 4") as caught:
            fleet.map(fn, range(4))
    for error in (caught.value, pickle.loads(pickle.dumps(caught.value))):
        assert isinstance(error, SampleError) and isinstance(error, Diverged) and error.index == 2


def set_up():
    decimal.getcontext().prec = 7
    torch.set_default_dtype(torch.float64)
    os.environ["RUNS"] = os.getenv("RUNS", "") + "x"


@pytest.mark.parametrize("workers", [0, 1])
def test_the_workers_own_settings_stay_until_the_trainer_changes_them(
    workers, tmp_path, monkeypatch
):
    name = f"sets_licence_{workers}"
    (tmp_path / f"{name}.py").write_text("import os\nos.environ['LICENCE'] = 'set'")
    monkeypatch.syspath_prepend(tmp_path)

    def state(_, solver=None):
        found = os.getenv("RUNS"), os.getenv("LICENCE"), np.geterr()["under"]
        return decimal.getcontext().prec, str(torch.ones(1).dtype), *found

    here = state(0)
    with Fleet(workers, initializer=set_up) as fleet:
        solver = fleet.per_worker(lambda: np.seterr(under="raise"))
        fleet.map(lambda name: bool(importlib.import_module(name)), [name])
        for trainers, expected in [(28, 7), (60, 60), (28, 7)]:
            with decimal.localcontext(prec=trainers):
                found = fleet.map(state, [0], solver=solver)
            assert found == [(expected, "torch.float32", "x", "set", "raise")]
    assert state(0) == here


def test_a_replacement_runs_the_initializer_before_it_loads_anything(tmp_path, monkeypatch):
    (tmp_path / "registers.py").write_text("import math\nmath.golden = 1.618")
    monkeypatch.syspath_prepend(tmp_path)

    def fn(marker, early):
        if not os.path.exists(marker):
            open(marker, "w").close()
            os.kill(os.getpid(), signal.SIGKILL)
        return early

    with Fleet(1, initializer="registers") as fleet:
        early = fleet.per_worker(lambda: importlib.import_module("math").golden)
        assert fleet.map(fn, [str(tmp_path / "died")], early=early) == [1.618]


def test_a_failing_initializer_fails_every_call_with_its_traceback(node, key_file):
    def find_licence():
        raise LookupError("no licence")

    with lossfleet.connect(node.address, key_file=key_file, initializer=find_licence) as fleet:
        for _ in range(2):
            with pytest.raises(SampleError, match=r"(?s)initializer failed.*no lic.*find_licence"):
                fleet.task(abs, on_error="skip")([1, 2])


@pytest.mark.parametrize(("wrong", "error"), [(3, TypeError), ("two words", ValueError)])
def test_a_wrong_initializer_is_refused_at_once(wrong, error):
    with pytest.raises(error, match="initializer"):
        Fleet(0, initializer=wrong)


def test_a_restricted_node_runs_only_a_listed_initializer(key_file):
    only = "--only", "math:sqrt", "--only", "gc:enable"
    with serving("--workers", 1, "--key-file", key_file, *only) as node:
        connect = functools.partial(lossfleet.connect, node.address, key_file=key_file)
        with connect(initializer="gc:enable") as fleet:
            assert fleet.map("math:sqrt", [4.0]) == [2.0]
        for unlisted in ("gc:disable", "gc", set_up):
            with connect(initializer=unlisted) as fleet, pytest.raises(SampleError, match="--only"):
                fleet.map("math:sqrt", [4.0])


def test_all_workers_hash_strings_alike(local, remote):
    assert len({*local.map(hash, ["word"] * 8), *remote.map(hash, ["word"] * 8)}) == 1
