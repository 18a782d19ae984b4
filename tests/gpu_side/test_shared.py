"""Trainable tensors, modules and buffers that all samples share."""

import copy
import warnings

import pytest
import torch
from plain import assert_same, leaf, loop
from scipy.spatial import KDTree
from torch import nn
from torch.testing import assert_close

from lossfleet import SampleError

GLOBAL_WEIGHT = leaf(3)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.tied, self.frozen, self.unused = (nn.Linear(3, 3) for _ in range(4))
        self.tied.weight = self.first.weight
        self.frozen.requires_grad_(False)
        self.double()

    def forward(self, x):
        assert self.tied.weight is self.first.weight
        return self.frozen(self.tied(self.first(x).tanh())).square().sum()


def trainable(*modules):
    return [each for module in modules for each in module.parameters() if each.requires_grad]


@pytest.mark.parametrize("kind", ["sum", "none", "layer"])
@pytest.mark.parametrize("way", ["fn", "keyword", "closure", "method", "sample"])
def test_parameters_get_the_sum_of_the_samples_gradients(fleet, kind, way):
    model, x = Net(), leaf(9, 3)
    fn, batch, shared = {
        "fn": (model, [x], {}),
        "keyword": (lambda x, model: model(x), [x], {"model": model}),
        "closure": (lambda x: model(x), [x], {}),
        "method": (model.forward, [x], {}),
        "sample": (lambda pair: pair[1](pair[0]), [[(row, model) for row in x]], {}),
    }[way]
    call = fleet.layer(fn) if kind == "layer" else fleet.loss(fn, reduction=kind)
    plain = loop(model, x)
    assert_same(
        call(*batch, **shared), plain.sum() if kind == "sum" else plain, [x, *trainable(model)]
    )


def test_globals_and_computed_tensors_get_gradients(fleet):
    def fn(x, scale, again):
        assert again is GLOBAL_WEIGHT
        return (x * GLOBAL_WEIGHT * scale[0]).sin().sum()

    x, raw = leaf(5, 3), leaf(2)
    shared = {"scale": raw.exp(), "again": GLOBAL_WEIGHT}
    assert_same(fleet.loss(fn)(x, **shared), loop(fn, x, **shared).mean(), [GLOBAL_WEIGHT, raw])


def test_each_sample_may_have_a_module_of_its_own(fleet):
    models, x = [Net() for _ in range(3)], leaf(3, 3)
    ours = fleet.loss(lambda model, x: model(x))(models, x)
    assert_same(ours, loop(lambda model, x: model(x), models, x).mean(), trainable(*models))


@pytest.mark.parametrize("kind", ["loss", "layer"])
@pytest.mark.parametrize("submit", [False, True])
def test_a_stale_activation_on_a_module_is_left_out_of_backward(fleet, kind, submit):
    model, x = Net(), leaf(4, 3)
    model.last = model(x[0])
    model.last.backward()
    call = getattr(fleet, kind)(model)
    ours = call.submit(x).result() if submit else call(x)
    assert_same(ours.mean(), loop(model, x).mean(), trainable(model))


@pytest.mark.parametrize("kind", ["loss", "layer"])
def test_sparse_embedding_gradients_stay_sparse(fleet, kind):
    table, tokens = nn.Embedding(50, 4, sparse=True), [torch.randint(50, (n,)) for n in range(1, 9)]

    def fn(tokens):
        return table(tokens).square().sum()

    (ours,) = torch.autograd.grad(3 * getattr(fleet, kind)(fn)(tokens).mean(), table.weight)
    (plain,) = torch.autograd.grad(3 * loop(fn, tokens).mean(), table.weight)
    assert ours.is_sparse
    assert_close(ours.to_dense(), plain.to_dense())


def test_workers_always_see_the_current_weights(fleet):
    model, x = Net(), leaf(6, 3)
    criterion, saved = fleet.loss(model), copy.deepcopy(model.state_dict())
    optimizer = torch.optim.Adam(trainable(model), lr=0.1, fused=True)
    changes = [
        lambda: None,
        lambda: model.first.weight.data.mul_(2),
        optimizer.step,
        lambda: model.load_state_dict(saved),
        lambda: setattr(model.frozen.bias, "data", torch.ones(3).double()),
        lambda: model.frozen.requires_grad_(True),
    ]
    for change in changes:
        change()
        ours = criterion(x)
        assert_same(ours, loop(model, x).mean(), trainable(model))
        ours.backward()
    assert model.unused.weight.grad is None


def test_backward_uses_the_weights_of_its_own_forward(fleet):
    weight, x = leaf(3, 3), leaf(4, 3)
    layer, before = fleet.layer(lambda x: (weight @ x * weight[0]).sin()), weight.detach().clone()
    first = layer(x)
    weight.data += 1
    layer(x)
    assert_same(first, (x @ before.T * before[0]).sin(), [x])


def test_train_and_eval_modes_travel(fleet):
    model, x = nn.Dropout(0.5), torch.ones(4, 100)
    layer = fleet.layer(model)
    assert set(layer(x).unique().tolist()) == {0, 2}
    assert torch.equal(layer.eval()(x), x)
    assert set(layer.train()(x).unique().tolist()) == {0, 2}


class Rebinds(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("level", torch.ones(2))

    def forward(self, x):
        self.level = self.level + x.detach().mean()
        return x * self.level[0]


class WritesUnseen(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("large", torch.ones(50_000))

    def forward(self, x):
        self.large.data += x.detach().mean()
        return x * self.large[:1]


@pytest.mark.parametrize("make", [lambda: nn.BatchNorm1d(3), Rebinds, WritesUnseen])
def test_samples_start_from_the_same_buffers_and_the_first_writes_back(fleet, make):
    model, x = make().double(), leaf(6, 5, 3)
    layer = fleet.layer(model)
    for step in range(2):
        replicas = [copy.deepcopy(model) for _ in x]
        plain = loop(lambda replica, sample: replica(sample), replicas, x)
        with warnings.catch_warnings(record=True, action="always") as caught:
            ours = layer(x)
        assert_same(ours, plain, [x])
        assert_close(model.state_dict(), replicas[0].state_dict())
        assert len(caught) == (step == 0)
        assert all(
            name in str(each.message) for each in caught for name, _ in model.named_buffers()
        )


def step_optimizer(model, x, **options):
    model(x).backward()
    torch.optim.SGD(trainable(model), lr=0.1, **options).step()


@pytest.mark.parametrize(
    "change",
    [
        step_optimizer,
        lambda model, x: step_optimizer(model, x, fused=True),
        lambda model, x: model.first.bias.data.add_(1),
        lambda model, x: setattr(model.first.bias, "data", model.first.bias.data + 1),
        lambda model, x: setattr(model.first, "bias", nn.Parameter(x.detach())),
    ],
    ids=["step", "fused", "data write", "data swap", "rebind"],
)
def test_changing_a_shared_parameter_raises_and_leaves_no_trace(local, change):
    def fn(x, guilty, model):
        if guilty:
            change(model, x)
        return model(x)

    model, x, criterion = Net(), leaf(8, 3), local.loss(fn)
    before = copy.deepcopy(model.state_dict())
    criterion(x, [False] * 8, model=model)
    with pytest.raises(SampleError, match="sample 2 failed: fn changed a shared parameter"):
        criterion(x, [index == 2 for index in range(8)], model=model)
    assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert_same(criterion(x, [False] * 8, model=model), loop(model, x).mean(), trainable(model))


def test_gradients_are_summed_on_the_workers(local):
    weight, x = leaf(100, 100), leaf(400, 100).detach()
    criterion = local.loss(lambda x: (weight @ x).sum())
    criterion(x)
    before = local.stats()["bytes_received"]
    criterion(x)
    assert local.stats()["bytes_received"] - before < len(x) / 8 * weight.nbytes


@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.GRU(3, 4),
        lambda: nn.utils.parametrizations.weight_norm(nn.Linear(3, 4)),
        lambda: nn.utils.parametrizations.weight_norm(nn.LSTM(3, 4), "weight_hh_l0"),
        lambda: nn.TransformerEncoderLayer(3, 1, 8, dropout=0.0),
    ],
    ids=["gru", "parametrized", "parametrized-lstm", "transformer"],
)
def test_builtin_modules_follow_their_updates(fleet, make):
    model, x = make().double(), leaf(3, 5, 3)

    def fn(x):
        return model(x)[0].sin().sum()

    criterion = fleet.loss(fn)
    for _ in range(2):
        assert_same(criterion(x), loop(fn, x).mean(), trainable(model))
        for parameter in model.parameters():
            parameter.data *= 0.9


def test_a_distribution_built_anew_does_not_keep_its_old_lazy_attributes(fleet):
    task = fleet.task(lambda action, policy: policy.log_prob(action))
    actions = torch.arange(8) % 3
    for _ in range(3):
        probs = torch.rand(3)
        ours = task(actions, policy=torch.distributions.Categorical(probs=probs))
        assert_close(torch.stack(ours), (probs / probs.sum()).log()[actions])


@pytest.mark.parametrize("kind", ["loss", "layer"])
def test_samples_may_share_a_piece_of_graph_that_a_keyword_cached(fleet, kind):
    scores, actions = leaf(3), torch.arange(8) % 3
    call = getattr(fleet, kind)(lambda action, policy: policy.log_prob(action))
    for _ in range(2):
        ours = call(actions, policy=torch.distributions.Categorical(probs=scores.softmax(0)))
        assert_same(ours.mean(), scores.log_softmax(0)[actions].mean(), [scores])


class Caching(nn.Linear):
    def __init__(self):
        super().__init__(3, 1, dtype=torch.float64)
        self.cache = {}

    def forward(self, x):
        if "kernel" not in self.cache:
            self.cache["kernel"] = self.weight + self.bias
        return (self.cache["kernel"] * x).sum()


def test_what_fn_cached_does_not_outlive_the_weights_or_the_grad_mode(fleet):
    model, x = Caching(), leaf(8, 3)
    criterion = fleet.loss(model)
    for _ in range(3):
        with torch.no_grad():
            model.weight += 1
            assert_close(criterion(x), loop(model, x).mean())
        model.cache.clear()
        assert_same(criterion(x), loop(model, x).mean(), [x, model.weight])
        model.cache.clear()


def test_a_captured_per_worker_value_keeps_its_state_while_weights_change(inline):
    log = inline.per_worker(list)

    def note(_, weight):
        log.append(1)
        return len(log)

    task = inline.task(note)
    assert [task([0], weight=torch.rand(3)) for _ in range(3)] == [[1], [2], [3]]


def test_a_parameter_that_fn_froze_gets_its_gradient_in_the_next_call(fleet):
    def fn(x, model, frozen):
        if frozen:
            model.requires_grad_(False)
        return model(x).sum()

    model, x, criterion = nn.Linear(3, 1).double(), leaf(8, 3), fleet.loss(fn)
    criterion(x, model=model, frozen=True).backward()
    assert model.weight.grad is None
    ours = criterion(x, model=model.requires_grad_(), frozen=False)
    assert_same(ours, model(x).mean(), [x, model.weight])


@pytest.mark.parametrize("way", ["keyword", "closure", "module"])
def test_a_new_object_of_the_same_shape_replaces_the_last_calls(fleet, way):
    def chamfer(points, tree):
        nearest = tree.data[tree.query(points.detach().numpy())[1]]
        return (points - torch.from_numpy(nearest)).square().sum()

    holder = nn.Module()
    criterion = fleet.loss(
        {
            "keyword": chamfer,
            "closure": lambda points: chamfer(points, tree),
            "module": lambda points: chamfer(points, holder.tree),
        }[way]
    )
    for _ in range(3):
        x, tree = leaf(4, 20, 3), KDTree(torch.rand(200, 3).double().numpy())
        holder.tree = tree
        ours = criterion(x, **({"tree": tree} if way == "keyword" else {}))
        assert_same(ours, loop(chamfer, x, tree=tree).mean(), [x])
