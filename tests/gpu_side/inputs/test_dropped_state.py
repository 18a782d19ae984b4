"""State that an object's own pickle drops reaches fn, or its use warns."""

import collections
import datetime
import functools
import os
import threading
import types
import warnings

import numpy as np
import pytest
import torch
from plain import assert_same, leaf, loop
from torch import nn
from torch.nn.utils import parametrize

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def traced(module):
    return torch.fx.symbolic_trace(module)


def compiled(module):
    return torch.compile(module, backend="eager")


@pytest.mark.parametrize("wrap", [traced, pytest.param(compiled, marks=pytest.mark.slow)])
def test_hooks_of_a_wrapped_module_run_until_they_are_removed(inline, wrap):
    warnings.filterwarnings("ignore", "The .grad attribute")  # The compiler looks at it.
    net, x = wrap(nn.Sequential(nn.Linear(3, 2)).double()), leaf(4, 3)
    hooks = [
        net.register_forward_hook(lambda _, __, output: output.softmax(0)),
        net.register_forward_pre_hook(lambda _, a, k: ((2 * a[0],), k), with_kwargs=True),
        net.register_full_backward_hook(lambda _, inputs, __: (3 * inputs[0],)),
    ]
    for hook in hooks:
        assert_same(inline.layer(net)(x), loop(net, x), [x, *net.parameters()])
        hook.remove()


def test_a_samples_own_traced_module_keeps_its_hook(inline):
    nets, x = [traced(nn.Linear(3, 2).double()) for _ in range(2)], leaf(2, 3)
    nets[1].register_forward_hook(lambda _, __, output: output.exp())

    def fn(net, row):
        return net(row)

    assert_same(inline.layer(fn)(nets, x), loop(fn, nets, x), [x, nets[1].weight])


class Signal(np.ndarray):
    def __array_finalize__(self, source):
        self.step = getattr(source, "step", 1.0)


class SlottedSignal(np.ndarray):
    __slots__ = ("step",)


class Masked(np.ma.MaskedArray):
    step = 1.0


class Tally(collections.Counter):
    step = 1.0


class Table(collections.defaultdict):
    step = 1.0


class Day(datetime.date):
    step = 1.0


SUBCLASSES = {
    "array": lambda: np.arange(3.0).view(Signal),
    "array with slots": lambda: np.arange(3.0).view(SlottedSignal),
    "masked array": lambda: Masked([1.0, 2.0], [True, False]),
    "Counter": lambda: Tally("aab"),
    "defaultdict": lambda: Table(list, a=[1]),
    "date": lambda: Day(2020, 1, 2),
}


@pytest.mark.parametrize("name", SUBCLASSES)
def test_an_own_subclass_keeps_its_attributes(fleet, name):
    def describe(value):
        return type(value).__name__, str(value), value.step

    value = SUBCLASSES[name]()
    for value.step in (0.5, 0.25):
        assert fleet.map(describe, [value] * 2) == [describe(value)] * 2
        assert fleet.map(lambda _, shared: describe(shared), [0], shared=value) == [describe(value)]


@pytest.mark.parametrize("decorator", [functools.cache, functools.singledispatch])
def test_a_decorated_function_keeps_its_attributes(local, decorator):
    @decorator
    def scaled(x):
        return x * getattr(scaled, "step", 1)

    scaled.step = 3
    assert local.map(scaled, [1, 2]) == [3, 6]


class Length(np.float64):
    pass


def test_a_numpy_scalar_with_attributes_arrives_as_its_value(local):
    length = Length(2)
    length.unit = "m"
    assert local.map(float, [length]) == [2.0]


def test_a_trainable_attribute_of_an_array_gets_its_gradient(local):
    signals, x = np.arange(12.0).reshape(4, 3).view(Signal), leaf(4)
    signals.step = leaf()

    def fn(gain, signal):
        return gain * float(signal.sum()) * signal.step

    assert_same(local.loss(fn)(x, signals), loop(fn, x, signals).mean(), [x, signals.step])


class Batch(dict):
    def __init__(self, items, scale=1.0):
        super().__init__(items)
        self.scale, self.lock, self.doubled = scale, threading.Lock(), 2 * self["x"]


def test_the_samples_of_an_own_mapping_get_the_attributes_that_the_batch_was_given(fleet):
    batch = Batch({"x": torch.arange(3.0)}, scale=10.0)
    batch.offset = 0.5
    found = fleet.map(lambda sample: float(sample.doubled * sample.scale + sample.offset), batch)
    assert found == [0.5, 20.5, 40.5]


class Annealed(nn.Linear):
    """It treats its trainer as a LightningModule does."""

    _trainer = None

    def __getstate__(self):
        return {**vars(self), "_trainer": None}

    def __setstate__(self, state):
        super().__setstate__({**state, "loaded": (os.getpid(), os.urandom(8))})

    def step_and_load(self, _):
        return self._trainer.global_step, self.loaded


def test_a_trainers_counters_follow_without_loading_the_program_again(fleet):
    model, loads = Annealed(2, 2), set()
    model._trainer = types.SimpleNamespace(current_epoch=0, lock=threading.Lock())
    task = fleet.task(model.step_and_load)
    for model._trainer.global_step in range(5):
        steps, loaded = zip(*task(range(4)), strict=True)
        assert set(steps) == {model._trainer.global_step}
        loads.update(loaded)
    assert len(loads) == len({pid for pid, _ in loads})


def test_all_samples_see_the_one_value_of_a_cached_parametrization(fleet):
    net, x = nn.Linear(6, 6).double(), leaf(4, 6)
    parametrize.register_parametrization(net, "weight", nn.Dropout(0.5))
    layer, outputs = fleet.layer(net), []
    for _ in range(2):
        with parametrize.cached():
            outputs.append(layer(x))
            assert_same(outputs[-1], loop(net, x), [x, *net.parameters()])
    assert not torch.equal(*outputs)
    first, second = layer(x[:1].expand(2, 6))
    assert not torch.equal(first, second)


def test_a_template_on_the_meta_device_travels(fleet):
    weights, x = dict(nn.Linear(3, 1).double().named_parameters()), leaf(4, 3)
    shared = {"weights": weights, "template": nn.Linear(3, 1, device="meta")}

    def fn(row, weights, template):
        return torch.func.functional_call(template, weights, (row,)).square().sum()

    ours = fleet.loss(fn)(x, **shared)
    assert_same(ours, loop(fn, x, **shared).mean(), [x, *weights.values()])
    with pytest.raises(TypeError, match="argument 0 is on the meta device"):
        fleet.loss(fn)(x.to("meta"), **shared)


def test_a_lazy_module_is_told_to_run_once(inline):
    with pytest.raises(TypeError, match=r"'net' \(at `.weight`\).*Run the lazy module") as error:
        inline.map(lambda x, net: 0, [1], net=nn.LazyLinear(2))
    assert "per_worker" not in str(error.value)


def test_a_module_that_trains_is_not_sent_to_per_worker_whole(inline):
    net = nn.Linear(2, 2)
    net.lock = threading.Lock()
    with pytest.raises(TypeError, match=r"`.lock`.*never train\. Take only this value out"):
        inline.map(lambda x, net: 0, [1], net=net)


@pytest.fixture
def one_rank(tmp_path):
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/ranks", rank=0, world_size=1)
    yield
    torch.distributed.destroy_process_group()


@pytest.mark.slow
@pytest.mark.usefixtures("one_rank")
def test_a_sharded_module_is_not_sent_to_per_worker(inline):
    from torch.distributed.fsdp import fully_shard

    net = fully_shard(nn.Linear(2, 2), mesh=torch.distributed.init_device_mesh("cpu", (1,)))
    for value in (net, net.weight):
        with pytest.raises(TypeError, match=r"keyword 'net'.*A sharded module") as error:
            inline.map(lambda x, net: 0, [1], net=value)
        assert "per_worker" not in str(error.value)
