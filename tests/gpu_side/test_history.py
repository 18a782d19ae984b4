"""Whatever came before it, a call gives what the plain loop gives at that moment."""

import importlib
import itertools
import random
import sys
from typing import NamedTuple

import numpy as np
import pytest
import torch
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    precondition,
    rule,
    run_state_machine_as_test,
)
from plain import leaf, loop
from scipy.interpolate import CubicSpline
from scipy.spatial import KDTree
from torch import distributions, nn
from torch.testing import assert_close

GLOBAL = None


def numbers(*shape):
    return torch.rand(shape, dtype=torch.float64) + 0.5


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.gain = nn.Linear(3, 3).double(), numbers().item()
        self.register_buffer("shift", numbers(3))

    def forward(self, x):
        hidden = self.gain * self.linear(x + self.shift)
        return hidden.sin() if self.training else hidden.cos()

    def derive(self):
        """Nothing here follows from the weights."""


class Derived(Net):
    """Leaves out of its pickle what follows from its weights."""

    def __init__(self):
        super().__init__()
        self.derive()

    def forward(self, x):
        return super().forward(x) * self.norm

    def derive(self):
        self.norm = self.linear.weight.detach().norm().item()

    def __getstate__(self):
        return {key: value for key, value in super().__getstate__().items() if key != "norm"}

    def __setstate__(self, state):
        super().__setstate__(state)
        self.derive()


def scaling(factor):
    return lambda x: factor * x


# Two things of one kind have the same shapes, so only their contents tell them apart.
KINDS = {
    "net": Net,
    "derived": Derived,
    "tensor": lambda: leaf(3),
    "array": lambda: numbers(3).numpy(),
    "long array": lambda: numbers(20_000).numpy(),
    "number": lambda: numbers().item(),
    "dict": lambda: {"factors": numbers(2).tolist()},
    "function": lambda: scaling(numbers().item()),
    "tree": lambda: KDTree(numbers(40, 3).numpy(), leafsize=2),
    "spline": lambda: CubicSpline(np.linspace(-5, 5, 6), numbers(6).numpy()),
    "normal": lambda: distributions.Normal(leaf(3), numbers(3)),
    "categorical": lambda: distributions.Categorical(numbers(3)),  # caches its logits when used
}


def use(thing, x):
    """A number that depends on ``x`` and on all that can change in ``thing``."""
    match thing:
        case KDTree():
            factor = float(thing.query(x.detach().numpy())[0])
        case CubicSpline():
            factor = torch.from_numpy(thing(x.detach().numpy()))
        case distributions.Normal():
            factor = thing.log_prob(x)
        case distributions.Categorical():
            factor = thing.logits
        case np.ndarray():
            factor = float(thing[0] * thing[-1])
        case dict():
            factor = sum(thing["factors"])
        case _:
            factor = thing(x) if callable(thing) else thing
    return (factor * x).sum()


def tensors(thing):
    """Those that may get a gradient."""
    if isinstance(thing, nn.Module):
        return list(thing.parameters())
    if isinstance(thing, distributions.Normal):
        return [thing.loc]
    return [thing] if isinstance(thing, torch.Tensor) else []


def write_in_place(thing):
    match thing:
        case np.ndarray():
            thing[-1] += 1
        case CubicSpline():
            thing.c *= 1.5
        case dict():
            thing["factors"][0] += 1
    for tensor in tensors(thing)[:1]:
        tensor.data.add_(0.25)


def replace_data(thing):
    for tensor in tensors(thing)[-1:]:
        tensor.data = numbers(*tensor.shape)


def step_optimizer(thing):
    for tensor in tensors(thing):
        tensor.grad = numbers(*tensor.shape)
        torch.optim.SGD([tensor], lr=0.1, fused=tensor.dim() > 1).step()


def flip_requires_grad(thing):
    for tensor in tensors(thing)[:1]:
        tensor.requires_grad_(not tensor.requires_grad)


CHANGES = [write_in_place, write_in_place, replace_data, step_optimizer, flip_requires_grad]
MODULE_CHANGES = {
    **{change.__name__: change for change in CHANGES},
    "mode": lambda net: net.train(not net.training),
    "attribute": lambda net: setattr(net, "gain", numbers().item()),
    "write buffer": lambda net: net.shift.add_(0.25),
    "new buffer": lambda net: setattr(net, "shift", numbers(3)),
    "new parameter": lambda net: setattr(net.linear, "weight", nn.Parameter(numbers(3, 3))),
    "new submodule": lambda net: setattr(net, "linear", nn.Linear(3, 3).double()),
    "load": lambda net: net.load_state_dict(Net().state_dict()),
}
PLACES = ("keyword", "closure", "global", "own module", "attribute", "sample")


class Reader(nn.Module):
    """Reads one thing from each place."""

    vectorize, kinds, samples = False, list(KINDS), [1, 2, 5]

    def __init__(self, closure):
        super().__init__()
        self.closure, self.attribute = closure, None

    def forward(self, x, sample, keyword):
        return self.read(x, *self.shared(keyword), sample)

    def shared(self, keyword):
        return keyword, *self.closure(), GLOBAL, self.attribute

    def read(self, x, *things):
        return sum(use(thing, x + index / 10) for index, thing in enumerate(things))

    def end_call(self):
        """What the user's own loop does after each batch."""


class CachingReader(Reader):
    """Keeps, with its graph, what it derives from all that the samples share."""

    cache = None

    def forward(self, x, sample, keyword):
        if self.cache is None:
            self.cache = self.read(torch.ones(3, dtype=x.dtype), *self.shared(keyword))
        return self.cache * x.sum() + self.read(x, sample)

    def end_call(self):
        vars(self).pop("cache")


class RestoringReader(Reader):
    """Branches on its sample while it has changed modules, itself and torch's modes."""

    def __init__(self, closure):
        super().__init__(closure)
        self.scratch = []

    def forward(self, x, sample, keyword):
        before = super().forward(x, sample, keyword) * (1 + len(self.scratch))
        nets = {thing: thing.training for thing in self.shared(keyword) if isinstance(thing, Net)}
        hooks = [net.eval().register_forward_hook(lambda _, __, y: 2 * y) for net in nets]
        self.scratch.append(None)
        torch.set_grad_enabled(False)
        during = super().forward(x, sample, keyword)
        factor = during.sin() if x.sum() > 0 else during.cos()
        torch.set_grad_enabled(True)
        self.scratch.pop()
        for (net, training), hook in zip(nets.items(), hooks, strict=True):
            net.train(training)
            hook.remove()
        return before * factor


class VectorizedReader(RestoringReader):
    """Its groups split at the branch. It leaves out the things that no group could read."""

    vectorize, samples = True, [1, 12, 16]
    kinds = tuple(kind for kind in KINDS if kind not in ("tree", "spline"))


class VectorizedCachingReader(CachingReader, VectorizedReader):
    def forward(self, x, sample, keyword):
        value = super().forward(x, sample, keyword)
        return value if x.sum() > 0 else value.sin()


class Call(NamedTuple):
    kind: str
    fn: str
    kept: bool
    samples: int
    ends: str


CALLS = Call(
    kind=["mean", "none", "layer"],
    fn=["module", "lambda"],
    kept=[True, False],
    samples=None,  # the reader's own
    ends=["now", "in flight", "late backward"],
)


class Unfinished(NamedTuple):
    """A call, and what the loop gave when it was made."""

    result: object
    inputs: list
    cotangent: torch.Tensor
    value: torch.Tensor
    gradients: tuple


class History(RuleBasedStateMachine):
    def __init__(self, fleet, own, reader=Reader):
        super().__init__()
        torch.manual_seed(0)
        self.fleet, self.own = fleet, own
        self.held, self.kinds, self.made, self.kept, self.unfinished = {}, {}, [], {}, []
        captured = None

        def capture(thing):
            nonlocal captured
            captured = thing

        self.capture, self.reader = capture, reader(lambda: (captured, own.setting))

    def put(self, place, kind, thing):
        self.kinds[place], self.held[place] = kind, thing
        match place:
            case "closure":
                self.capture(thing)
            case "global":
                globals()["GLOBAL"] = thing
            case "own module":
                self.own.setting = thing
            case "attribute":
                del self.reader.attribute  # a submodule may only be replaced by another
                self.reader.attribute = thing

    def make(self, place, kind):
        self.made.append((kind, KINDS[kind]()))
        self.put(place, *self.made[-1])

    def modules(self):
        return [thing for thing in self.held.values() if isinstance(thing, Net)]

    def derive(self):
        for module in self.modules():
            module.derive()

    def any_call(self):
        return Call(*map(self.chance.choice, CALLS._replace(samples=self.reader.samples)))

    def build(self, call):
        reader = self.reader
        fn = reader if call.fn == "module" else lambda *batch, **shared: reader(*batch, **shared)
        if call.kind == "layer":
            return self.fleet.layer(fn, vectorize=reader.vectorize)
        return self.fleet.loss(fn, reduction=call.kind, vectorize=reader.vectorize)

    def call(self, call):
        criterion = self.build(call)
        if call.kept:
            criterion = self.kept.setdefault((call.kind, call.fn), criterion)
        x, shared = leaf(call.samples, 3), {"keyword": self.held["keyword"]}
        batch = (x, [self.held["sample"]] * call.samples)
        if call.ends == "in flight":
            result = criterion.submit(*batch, **shared).result
        else:
            result = [criterion(*batch, **shared)].pop

        value = loop(self.reader, *batch, **shared)
        self.reader.end_call()
        value = value.mean() if call.kind == "mean" else value
        # Also of things that were put away, which must get no gradient.
        inputs = [x, *(t for _, thing in self.made for t in tensors(thing) if t.requires_grad)]
        cotangent = numbers(*value.shape)
        gradients = torch.autograd.grad(value, inputs, cotangent, allow_unused=True)
        self.unfinished.append(Unfinished(result, inputs, cotangent, value.detach(), gradients))
        if call.ends == "now":
            self.finish(-1)

    def finish(self, index):
        result, inputs, cotangent, value, gradients = self.unfinished.pop(index)
        ours = result()
        assert_close(ours, value)
        pairs = [pair for pair in zip(inputs, gradients, strict=True) if pair[0].requires_grad]
        inputs, expected = zip(*pairs, strict=True)
        assert_close(torch.autograd.grad(ours, inputs, cotangent, allow_unused=True), expected)

    def go_on(self, *change):
        """Most changes are seen by a call at once. The others add up."""
        self.derive()
        count = self.chance.choice([0, 1, 1, 1, 2])
        calls = [self.any_call() for _ in range(count)]
        print(*change, self.kinds, calls)
        for call in calls:
            self.call(call)

    # Hypothesis orders the rules. Its own draws favour the first choice too much for so few
    # examples, so the details come from a generator that it seeds.
    @initialize(chance=st.randoms(use_true_random=True))
    def fill_every_place(self, chance):
        self.chance = chance
        others = chance.sample(self.reader.kinds, len(PLACES) - 1)
        kinds = [chance.choice(["net", "derived"]), *others]
        for place, kind in zip(chance.sample(PLACES, len(PLACES)), kinds, strict=True):
            self.make(place, kind)
        self.go_on("start")

    @rule()
    def replace_by_any_kind(self):
        place = self.chance.choice(PLACES)
        self.make(place, self.chance.choice(self.reader.kinds))
        self.go_on("replace", place)

    @rule()
    def replace_by_the_same_kind(self):
        place = self.chance.choice(PLACES)
        self.make(place, self.kinds[place])
        self.go_on("renew", place)

    @rule()
    def bring_back_or_tie(self):
        place = self.chance.choice(PLACES)
        self.put(place, *self.chance.choice(self.made))
        self.go_on("reuse", place)

    @rule()
    def change_in_place(self):
        change, places = self.chance.choice(CHANGES), self.chance.sample(PLACES, 2)
        for place in places:
            change(self.held[place])
        self.go_on(change.__name__, places)

    @precondition(modules)
    @rule()
    def change_a_module(self):
        name = self.chance.choice(list(MODULE_CHANGES))
        MODULE_CHANGES[name](self.chance.choice(self.modules()))
        self.go_on(name)

    @precondition(lambda self: self.unfinished)
    @rule()
    def finish_an_earlier_call(self):
        self.finish(self.chance.randrange(len(self.unfinished)))
        self.go_on("no change")

    def teardown(self):
        while self.unfinished:
            self.finish(0)


@pytest.fixture
def own(tmp_path, monkeypatch):
    """A module of the user's own, which only the trainer can import."""
    (tmp_path / "own_history.py").write_text("setting = None\n")
    monkeypatch.syspath_prepend(tmp_path)
    yield importlib.import_module("own_history")
    del sys.modules["own_history"]


@pytest.mark.parametrize("reader", [Reader, CachingReader])
def test_equal_calls_see_new_contents_of_every_kind(fleet, own, reader):
    """Where nothing else differs a cache is most tempting, so this is not left to chance."""
    history = History(fleet, own, reader)
    history.fill_every_place(random.Random(0))
    for kind, place in zip(KINDS, itertools.cycle(PLACES)):
        call = history.any_call()
        for _ in range(2):
            history.make(place, kind)
            history.call(call)
        write_in_place(history.held[place])
        history.derive()
        history.call(call)
    history.teardown()


def test_every_call_of_a_history_matches_the_plain_loop(fleet, own):
    # No shrinking: the fleet remembers earlier examples too, so a fault need not come again.
    # The history is printed instead.
    limits = settings(max_examples=12, stateful_step_count=12, phases=[Phase.generate])
    run_state_machine_as_test(lambda: History(fleet, own), settings=limits)


@pytest.mark.filterwarnings("ignore:.*one at a time")
@pytest.mark.parametrize(
    "reader", [CachingReader, RestoringReader, VectorizedReader, VectorizedCachingReader]
)
def test_a_fn_that_caches_or_restores_state_matches_the_plain_loop(local, own, reader):
    histories = []

    def start():
        histories.append(History(local, own, reader))
        return histories[-1]

    limits = settings(max_examples=4, stateful_step_count=8, phases=[Phase.generate])
    run_state_machine_as_test(start, settings=limits)
    learnt = [each.history.vectorizing for history in histories for each in history.kept.values()]
    assert any(each and each.lead > 0 for each in learnt) == reader.vectorize
