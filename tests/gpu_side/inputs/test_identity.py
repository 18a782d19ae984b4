"""Objects keep their identity and arrays their layout; what cannot travel is named by its path."""

import ctypes
import dataclasses
import importlib
import math
import sys
import threading
import types

import numpy as np
import pytest
import torch
from plain import assert_same, leaf

from lossfleet import SampleError

LIMIT = 3


class Node:
    def score(self):
        return 1


def test_samples_are_the_keys_of_a_dict_that_fn_holds(fleet):
    nodes = [Node() for _ in range(6)]
    weights = {node: float(at) for at, node in enumerate(nodes[:4])}
    task = fleet.task(lambda node: weights.get(node))
    for batch in (nodes, nodes[::-1], nodes[2:3], nodes[4:]):
        assert task(batch) == [weights.get(node) for node in batch]


@dataclasses.dataclass(frozen=True, slots=True)
class Token:
    text: str


@pytest.mark.parametrize("pad", [object(), Token("pad")], ids=["object", "slots"])
def test_a_sentinel_is_one_object(fleet, pad):
    rows = [[1, pad, pad], [pad], [Token("pad"), 2]]
    assert fleet.map(lambda row, pad: sum(x is not pad for x in row), rows, pad=pad) == [1, 0, 2]


class Environment:
    def __init__(self, start):
        self.position, self.visited = np.array([start]), []


class Agent:
    def __init__(self):
        self.envs = [Environment(float(start)) for start in range(3)]

    def rollout(self, env):
        if env is None:
            return [len(each.visited) for each in self.envs]
        env.position += 1
        env.visited.append(1)
        env.steps = getattr(env, "steps", 0) + 1
        return self.envs.index(env), float(env.position[0]), len(env.visited), env.steps


@pytest.mark.filterwarnings("error")
def test_an_environment_that_fn_also_holds_is_fresh_for_every_sample(fleet):
    agent = Agent()
    expected = [*((at, at + 1.0, 1, 1) for at in range(3)), [0, 0, 0]]
    for _ in range(3):
        assert fleet.map(agent.rollout, [*agent.envs, None] * 4) == expected * 4
    assert [env.position[0] for env in agent.envs] == [0, 1, 2]


def test_a_submodule_that_is_also_a_sample_gets_its_whole_gradient(fleet):
    heads = torch.nn.ModuleList(torch.nn.Linear(3, 1).double() for _ in range(3))

    def fn(x, head):
        return (head(x) * heads[0](x)).sum() * list(heads).index(head)

    x = leaf(3, 3)
    ours = fleet.loss(fn, reduction="sum")(x, list(heads))
    assert_same(ours, sum(map(fn, x, heads)), [x, *heads.parameters()])


class Scaler:
    def __getstate__(self):
        return {"scale": lambda x: 2 * x}


def test_an_object_that_fn_also_holds_may_make_its_state_anew_each_time(fleet):
    scaler = Scaler()
    found = fleet.map(lambda own: (own is scaler, own.scale(3)), [scaler, Scaler()])
    assert found == [(True, 6), (False, 6)]


def test_a_fortran_ordered_array_arrives_so(fleet):
    def raw(own, shared):
        return [list((ctypes.c_double * 6).from_address(a.ctypes.data)) for a in (own, shared)]

    matrix = np.asfortranarray(np.arange(6.0).reshape(2, 3))
    assert fleet.map(raw, [matrix], shared=matrix) == [raw(matrix, matrix)]


def test_eval_sees_the_modules_names(fleet):
    formulas = ["math.sqrt(4)", "LIMIT + Node().score()"]
    assert fleet.map(lambda formula: eval(formula), formulas) == [math.sqrt(4), 4]


@pytest.mark.filterwarnings("error")
def test_eval_is_not_stopped_by_globals_that_it_does_not_use(remote, tmp_path, monkeypatch):
    (folder := tmp_path / "site-packages").mkdir()
    (folder / "only_in_the_trainer.py").touch()
    monkeypatch.syspath_prepend(folder)
    monkeypatch.setitem(globals(), "plots", importlib.import_module("only_in_the_trainer"))
    monkeypatch.setitem(globals(), "unused", [np.random.default_rng(), threading.Lock()])
    task = remote.task(lambda formula: eval(formula))
    assert task(["LIMIT"]) == [3]
    with pytest.raises(SampleError, match="No module named 'only_in_the_trainer'"):
        task(["plots.show()"])


def test_eval_is_not_stopped_by_names_from_a_package_that_the_node_lacks(
    remote, tmp_path, monkeypatch
):
    (folder := tmp_path / "site-packages").mkdir()
    (folder / "trainers_plots.py").write_text("def show(): pass\nclass Figure: pass")
    monkeypatch.syspath_prepend(folder)
    for name in ("show", "Figure"):
        monkeypatch.setitem(
            globals(), name, getattr(importlib.import_module("trainers_plots"), name)
        )
    task = remote.task(lambda formula: eval(formula))
    assert task(["LIMIT"]) == [3]
    with pytest.raises(SampleError, match="No module named 'trainers_plots'"):
        task(["show()"])
    monkeypatch.setitem(globals(), "Chart", type("Chart", (globals()["Figure"],), {}))
    assert task(["LIMIT"]) == [3]
    monkeypatch.setitem(globals(), "figure", globals()["Figure"]())
    with pytest.raises(SampleError, match="No module named 'trainers_plots'"):
        task(["LIMIT"])


SCRIPT = """
import threading
import torch

model, lock = torch.nn.Linear(3, 3), threading.Lock()

def evaluate():
    model.train()

def train():
    with lock:
        return model

def value(x, formula):
    return eval(formula)

def with_gradient(x, formula):
    return eval(formula), 2 * x
"""


@pytest.fixture
def script(monkeypatch):
    module = types.ModuleType("a_script")
    monkeypatch.setitem(sys.modules, "a_script", module)
    exec(SCRIPT, vars(module))
    return module


def test_eval_is_not_stopped_by_a_scripts_model_when_the_gradient_is_returned(fleet, script):
    x = leaf(2, 3)
    ours = fleet.loss(script.with_gradient, grad="returned")(x, formula="(x * x).sum()")
    assert_same(ours, (x * x).sum() / 2, [x])


def test_eval_trains_a_global_model_but_leaves_the_last_steps_graph_alone(fleet, script):
    x, visits = torch.ones(2, 3), []
    script.last_loss = leaf(3).sum()
    script.last_loss.grad_fn.register_prehook(visits.append)
    ours = fleet.loss(script.value)(x, formula="model(x).sum()")
    ours.backward()
    assert script.model.bias.grad.tolist() == [1, 1, 1]
    assert not visits


def test_eval_with_a_namespace_of_its_own_sends_no_globals(remote, monkeypatch):
    monkeypatch.setitem(globals(), "DATA", np.zeros(1_000_000))
    before = remote.stats()["bytes_sent"]
    assert remote.map(lambda formula: eval(formula, {"x": abs(-2)}), ["x + 1"]) == [3]
    assert remote.stats()["bytes_sent"] - before < 100_000


class Wrapper:
    def __init__(self, inner):
        self.inner = inner

    def __getattr__(self, name):
        return getattr(self.inner, name)


def test_a_sample_may_hold_a_bound_method_or_be_a_wrapper(fleet):
    node = Node()
    node.method = node.score
    assert fleet.map(lambda sample: sample.method(), [node, Wrapper(node)]) == [1, 1]


class Trainer:
    def __init__(self):
        self.parent = self
        self.bars = {"train": types.SimpleNamespace(owner=self, lock=threading.Lock())}

    def loss(self, x):
        return x.sum()


def test_what_cannot_travel_is_named_by_its_path(inline):
    trainer, path = Trainer(), r"\.bars\['train'\]\.lock"
    with pytest.raises(TypeError, match=rf"^fn\.__self__{path} cannot be sent"):
        inline.loss(trainer.loss)(torch.ones(2, 3))
    with pytest.raises(TypeError, match=rf"^keyword 'trainer' \(at `{path}`\)"):
        inline.map(lambda x, trainer: x, [0], trainer=trainer)
    with pytest.raises(TypeError, match=rf"^sample 1 of argument 0 \(at `\[0\]{path}`\)"):
        inline.map(len, [[], [trainer]])
    with pytest.raises(TypeError, match=rf"through `trainer{path}`"):
        inline.map(lambda _: trainer, [0])


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_scripted_module_is_named_by_its_path(inline):
    scripted = torch.jit.script(torch.nn.Linear(3, 1))
    with pytest.raises(TypeError, match=r"through `scripted.*Send a module that pickles"):
        inline.loss(lambda x: scripted(x).sum())(torch.ones(2, 3))


def test_a_long_chain_is_named_by_its_start(inline):
    chain = None
    for _ in range(20_000):  # Python 3.13 pickles some thousands of levels
        chain = types.SimpleNamespace(next=chain)
    with pytest.raises(ValueError, match=r"`chain\.next\.next.*nested too deeply"):
        inline.map(lambda _: chain, [0])


def test_no_handle_is_advised_for_what_needs_a_gradient(inline):
    with pytest.raises(TypeError, match="dense tensors") as caught:
        inline.loss(torch.sparse.sum)([torch.eye(3).to_sparse().requires_grad_()])
    assert "per_worker" not in str(caught.value)
