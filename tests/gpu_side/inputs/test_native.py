"""Compiled functions, native libraries and operators reach the workers."""

import ctypes
import importlib
import importlib.util
import shutil
import subprocess
import sysconfig

import pytest
import torch
from plain import assert_same, leaf, loop
from scipy.linalg.blas import dnrm2

from lossfleet import SampleError

WRAPPER = """
import ctypes, ctypes.util
GAIN = 1.0
library = ctypes.CDLL(ctypes.util.find_library("m"))
library.cos.restype = ctypes.c_double

class Quotient(ctypes.Structure):
    _fields_ = [("quot", ctypes.c_int), ("rem", ctypes.c_int)]

class Integers:
    div = ctypes.CDLL(None).div
    div.restype = Quotient

def fn(x):
    result = Integers.div(7, 2)
    return GAIN * library.cos(ctypes.c_double(x)), isinstance(result, Quotient) and result.rem
"""

OPERATORS = """
import torch
FACTOR = 3.0

@torch.library.custom_op("own_ops::scale", mutates_args=())
def scale(x: torch.Tensor) -> torch.Tensor:
    return torch.from_numpy(FACTOR * x.detach().numpy())

scale.register_autograd(lambda context, gradient: FACTOR * gradient)

library = torch.library.Library("own_ops", "FRAGMENT")
library.define("cube(Tensor x) -> Tensor")
library.impl("cube", lambda x: FACTOR * x**3, "CompositeImplicitAutograd")
"""

EXTENSION = """
#include <Python.h>
static PyObject *twice(PyObject *self, PyObject *x) { return PyNumber_Add(x, x); }
static PyMethodDef methods[] = {{"twice", twice, METH_O, 0}, {0}};
static PyModuleDef module = {PyModuleDef_HEAD_INIT, "in_a_build_folder", 0, 0, methods};
PyMODINIT_FUNC PyInit_in_a_build_folder(void) { return PyModuleDef_Init(&module); }
"""


@pytest.fixture(scope="module")
def own(tmp_path_factory):
    folder = tmp_path_factory.mktemp("own")
    (folder / "own_libm.py").write_text(WRAPPER)
    (folder / "own_operators.py").write_text(OPERATORS)
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(folder)
        yield importlib.import_module


@pytest.fixture(params=["local", "inline"])
def here(request):
    return request.getfixturevalue(request.param)


def test_a_compiled_function_travels_by_its_name(fleet):
    sine, x = torch.ops.aten.sin.default, leaf(3, 2)
    assert_same(fleet.loss(lambda v: sine(v).sum())(x), x.sin().sum(1).mean(), [x])
    assert fleet.map(lambda norm: norm([3.0, 4.0]) + dnrm2([1.0]), [dnrm2]) == [6.0]


def test_a_module_that_wraps_a_c_library_works_and_its_globals_follow(here, own, monkeypatch):
    wrapper = own("own_libm")
    for gain in (1.0, 2.5):
        monkeypatch.setattr(wrapper, "GAIN", gain)
        assert here.map(lambda x: wrapper.fn(x), [0.0, 1.0]) == [wrapper.fn(0.0), wrapper.fn(1.0)]


def test_a_library_that_no_module_sets_up_is_refused_with_advice(local):
    libc = ctypes.CDLL(None)
    with pytest.raises(TypeError, match=r'`libc`.*"package.module:name"'):
        local.map(lambda x: libc.abs(x), [-1])


def test_an_own_operator_works_and_its_globals_follow(here, own, monkeypatch):
    module, x = own("own_operators"), leaf(3, 2)
    scale = module.scale
    for fn in [
        lambda v: torch.ops.own_ops.cube(v).sum(),
        lambda v: torch.ops.own_ops.scale(v).sum(),
        lambda v: scale(v).sum(),
    ]:
        for factor in (3.0, 5.0):
            monkeypatch.setattr(module, "FACTOR", factor)
            assert_same(here.loss(fn)(x), loop(fn, x).mean(), [x])


def test_an_operator_that_a_node_cannot_import_points_to_the_initializer(remote, own):
    scale = own("own_operators").scale
    for fn in (lambda v: scale(v).sum(), lambda v: torch.ops.own_ops.cube(v).sum()):
        with pytest.raises(SampleError, match="initializer="):
            remote.loss(fn)(leaf(3, 2))


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
def test_an_extension_from_a_build_folder_works(local, tmp_path):
    library, headers = tmp_path / "in_a_build_folder.so", sysconfig.get_path("include")
    command = ["cc", "-shared", "-fPIC", "-I", headers, "-xc", "-", "-o", library]
    subprocess.run(command, input=EXTENSION, text=True, check=True)
    spec = importlib.util.spec_from_file_location(library.stem, library)
    extension = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(extension)
    assert local.map(lambda x: extension.twice(x), [1, 2]) == [2, 4]
    assert local.map(extension.twice, [1, 2]) == [2, 4]
