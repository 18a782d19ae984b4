"""Every example gives the plain loop's gradients through a fleet, and learns its task."""

import copy
import functools
import itertools
import random
import re

import decision_focused
import forecast
import matplotlib.image
import numpy as np
import ode_parameters
import per_sample_model
import pytest
import ragged_samples
import set_prediction
import shortest_path
import slice_layer
import smoothing
import torch
import torch.nn.functional as F
import whole_batches
from soft_dtw import soft_dtw
from torch.testing import assert_close

import lossfleet

pytestmark = pytest.mark.filterwarnings("error:the fleet differs", "ignore:audit=True does nothing")


@pytest.fixture
def fleet(local, monkeypatch):
    """It audits every loss and layer, so each test also shows that the audit stays quiet."""
    for name in ("loss", "layer"):
        monkeypatch.setattr(local, name, functools.partial(getattr(local, name), audit=True))
    return local


def assert_same_loss(actual, expected, inputs, **tolerance):
    """Compare two losses and their gradients, of which at least one must not be zero."""
    inputs = list(inputs)
    assert_close(actual, expected, **tolerance)
    gradients = torch.autograd.grad(expected, inputs, retain_graph=True)
    assert any(gradient.any() for gradient in gradients)
    assert_close(torch.autograd.grad(actual, inputs), gradients, **tolerance)


# A loss at the end of a network


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:h5py not installed")
@pytest.mark.parametrize("gamma", [0.01, 0.1, 2.0])
def test_soft_dtw_matches_tslearn(fleet, gamma):
    from tslearn.metrics import SoftDTW, SquaredEuclidean  # takes seconds

    lengths = [(1, 1), (1, 6), (7, 1), (20, 20), (13, 31)]
    preds = [torch.randn(n, dtype=torch.float64, requires_grad=True) for n, _ in lengths]
    targets = [torch.randn(m, dtype=torch.float64) for _, m in lengths]
    criterion = fleet.loss(soft_dtw, grad="returned", numpy=True, reduction="none")
    values = criterion(preds, targets, gamma=gamma)
    values.sum().backward()

    for value, pred, target in zip(values, preds, targets, strict=True):
        distances = SquaredEuclidean(pred.detach().numpy()[:, None], target.numpy()[:, None])
        reference = SoftDTW(distances, gamma=gamma)
        assert value.item() == pytest.approx(reference.compute())
        assert_close(pred.grad.numpy(), distances.jacobian_product(reference.grad())[:, 0])


@pytest.mark.slow
@pytest.mark.parametrize(("n", "m", "gamma"), [(0, 3, 0.1), (3, 0, 0.1), (3, 3, 0.0)])
def test_soft_dtw_refuses_what_it_cannot_align(n, m, gamma):
    with pytest.raises(ValueError, match="non-empty series and gamma > 0"):
        soft_dtw(np.zeros(n, np.float32), np.zeros(m, np.float32), gamma)


@pytest.mark.slow
def test_forecaster_gradients_match_the_plain_loop(fleet):
    weeks = torch.tensor(forecast.load_series().to_numpy() / forecast.SCALE, dtype=torch.float32)
    past, future = (part[::300] for part in forecast.windows(weeks))
    model = forecast.Forecaster()
    criterion = fleet.loss(soft_dtw, grad="returned", numpy=True)

    actual = criterion(model(past), future, gamma=forecast.GAMMA)
    expected = forecast.PlainLoop.apply(model(past), future)
    assert_same_loss(actual, expected, model.parameters(), rtol=1e-4, atol=1e-4)


@pytest.mark.integration
def test_demo_beats_the_last_year_repeated_and_saves_its_plot(tmp_path, capsys):
    plot = tmp_path / "new folder" / "forecast.png"
    errors = forecast.main(["--steps", "40", "--output", str(plot)])

    assert errors["model"] < errors["last year repeated"] / 2
    assert matplotlib.image.imread(plot).std() > 0
    printed = capsys.readouterr().out
    assert "step   40/40" in printed
    assert "plain loop" in printed


def test_demo_refuses_too_few_steps_to_time(capsys):
    with pytest.raises(SystemExit):
        forecast.main(["--steps", "1"])
    assert "--steps must be at least 2" in capsys.readouterr().err


# A layer in the middle of a network


def test_peak_hold_passes_gradcheck():
    x = torch.randn(40, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(slice_layer.PeakHold.apply, x)


def test_slice_layer_gradients_match_the_plain_loop(fleet):
    def plain_layer(x):
        return torch.stack([torch.stack(list(map(slice_layer.PeakHold.apply, row))) for row in x])

    traces, labels = slice_layer.make_traces(5)
    model = slice_layer.Detector(plain_layer)
    expected = F.cross_entropy(model(traces), labels)
    model.peak_hold = fleet.layer(slice_layer.PeakHold.apply, batch_dims=2)
    assert_same_loss(F.cross_entropy(model(traces), labels), expected, model.parameters())


# Whole models. Float64 lets the tolerances be tight although the sums are taken in another order.


def cluster_job():
    batches = [
        [{key: value.double() for key, value in cluster.items()} for cluster in clusters]
        for clusters in map(ragged_samples.make_clusters, [5] * 20)
    ]
    model = ragged_samples.make_potential().double()
    return ragged_samples.train, ragged_samples.cluster_error, "sum", model, batches


def digits_job():
    images, labels = whole_batches.load_images()
    groups = [whole_batches.draw_batches(images.double(), labels) for _ in range(20)]
    model = whole_batches.Classifier().double()
    return whole_batches.train, whole_batches.batch_loss, "mean", model, groups


def tree_job():
    # So few trees that some steps leave an operation unused, which Adam must then skip.
    rng = random.Random(0)
    batches = [per_sample_model.make_batch(rng, 3) for _ in range(20)]
    model = per_sample_model.TreeNetwork().double()
    return per_sample_model.train, per_sample_model.squared_error, "mean", model, batches


def plain_criterion(fn, reduction):
    def criterion(*batch, model):
        values = torch.stack([fn(*sample, model=model) for sample in zip(*batch, strict=True)])
        return values.sum() if reduction == "sum" else values.mean()

    return criterion


@pytest.mark.parametrize("job", [cluster_job, digits_job, tree_job])
@pytest.mark.parametrize("steps", [1, 20])
def test_whole_model_has_the_plain_loops_gradients_and_weights(fleet, job, steps):
    train, fn, reduction, initial, batches = job()
    actual, expected = copy.deepcopy(initial), copy.deepcopy(initial)
    train(actual, fleet.loss(fn, reduction=reduction), batches[:steps])
    train(expected, plain_criterion(fn, reduction), batches[:steps])

    for ours, theirs in zip(actual.parameters(), expected.parameters(), strict=True):
        assert_close(ours.grad, theirs.grad)
        assert_close(ours, theirs)
    assert not torch.equal(next(expected.parameters()), next(initial.parameters()))


def test_graph_smoothing_passes_gradcheck():
    features = torch.randn(9, 2, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(
        whole_batches.GraphSmoothing.apply, (features, torch.rand(9, 5))
    )


# Solvers


def test_set_loss_gradients_match_the_plain_loop(fleet):
    model = set_prediction.make_model()
    images, spots = set_prediction.make_images(9)
    slots = model(images)
    actual, terms = fleet.loss(set_prediction.set_loss, has_aux=True)(slots, spots)
    values, plain = zip(*map(set_prediction.set_loss, slots, spots), strict=True)

    assert_close(terms, {name: torch.stack([each[name] for each in plain]) for name in plain[0]})
    assert_same_loss(actual, torch.stack(values).mean(), model.parameters())


def cheapest_by_enumeration(costs):
    """Return the cheapest route for each row of costs, by trying all 70."""
    side, roads = decision_focused.SIDE, decision_focused.ROADS
    moves = range(2 * (side - 1))
    routes = []
    for southward in itertools.combinations(moves, side - 1):
        nodes = itertools.accumulate((side if m in southward else 1 for m in moves), initial=0)
        taken = set(itertools.pairwise(nodes))
        routes.append([road in taken for road in roads])
    routes = torch.tensor(routes, dtype=costs.dtype)
    return routes[(costs @ routes.T).argmin(1)]


def test_highs_routes_and_gradients_match_a_search_of_all_routes(fleet):
    believed = torch.rand(8, len(decision_focused.ROADS), dtype=torch.float64, requires_grad=True)
    actual = torch.rand_like(believed)
    layer = fleet.layer(
        decision_focused.cheapest_route, grad=decision_focused.route_vjp, numpy=True
    )
    routes = layer(believed, solver=fleet.per_worker(decision_focused.build_solver))
    routes.backward(actual)

    chosen = cheapest_by_enumeration(believed)
    nudged = cheapest_by_enumeration(believed + decision_focused.NUDGE * actual)
    assert not torch.equal(chosen, nudged)
    assert_close(routes, chosen)
    assert_close(believed.grad, (nudged - chosen) / decision_focused.NUDGE)


def misfit_by_runge_kutta(log_rates, observed, substeps=5):
    """The ODE example's loss with a solver written in torch, which autograd can differentiate."""
    rates, step = log_rates.exp(), ode_parameters.TIMES[1] / substeps

    def slope(state):
        return torch.stack(ode_parameters.lotka_volterra(state, None, *rates))

    states = [torch.tensor(ode_parameters.STARTS, dtype=torch.float64).T]
    for _ in range((len(observed) - 1) * substeps):
        k1 = slope(states[-1])
        k2 = slope(states[-1] + step / 2 * k1)
        k3 = slope(states[-1] + step / 2 * k2)
        k4 = slope(states[-1] + step * k3)
        states.append(states[-1] + step / 6 * (k1 + 2 * k2 + 2 * k3 + k4))
    return (torch.stack(states[::substeps]) / observed).log().square().mean()


@pytest.mark.parametrize(
    ("estimator", "options", "tolerance"),
    # SPSA's relative error is about sqrt(3 / draws) with four parameters: 0.08 here.
    [("FiniteDifferences", {}, 1e-3), ("SPSA", {"draws": 500}, 0.25)],
)
def test_estimated_ode_gradient_matches_autograd(fleet, estimator, options, tolerance):
    observed = torch.from_numpy(ode_parameters.simulate(ode_parameters.TRUE_RATES))
    log_rates = torch.tensor(ode_parameters.FIRST_GUESS, dtype=torch.float64).log().requires_grad_()
    grad = getattr(lossfleet, estimator)(**options)
    loss = fleet.loss(ode_parameters.misfit, grad=grad, numpy=True)(log_rates[None], observed[None])
    loss.backward()

    expected = misfit_by_runge_kutta(log_rates, observed)
    (gradient,) = torch.autograd.grad(expected, log_rates)
    assert loss.item() == pytest.approx(expected.item(), rel=1e-4)
    assert (log_rates.grad - gradient).norm() < tolerance * gradient.norm()


# Each example learns


@pytest.mark.integration
@pytest.mark.parametrize("example", [slice_layer, whole_batches], ids=lambda e: e.__name__)
def test_classifier_learns(fleet, example):
    before, after = example.main(fleet)
    assert before < 0.65
    assert after > 0.8


@pytest.mark.integration
@pytest.mark.parametrize(
    "example",
    [ragged_samples, per_sample_model, set_prediction, decision_focused],
    ids=lambda e: e.__name__,
)
def test_held_out_error_falls_to_a_third(fleet, example):
    before, after = example.main(fleet)
    assert 0 <= after < before / 3


def test_shortest_route_is_the_one_that_the_linear_program_finds():
    solver = decision_focused.build_solver()
    positions = [shortest_path.ROADS.index(road) for road in decision_focused.ROADS]
    for costs in np.random.default_rng(0).normal(size=(5, len(positions))):
        expected = decision_focused.cheapest_route(costs[positions], solver)
        assert shortest_path.shortest_route(costs)[positions].tolist() == expected.tolist()


@pytest.mark.integration
def test_training_through_the_solver_beats_two_stages(fleet):
    two_stage, end_to_end = shortest_path.main(fleet)
    assert 0 <= end_to_end < two_stage / 1.5


@pytest.mark.integration
def test_both_estimators_recover_the_ode_rates(fleet):
    found = ode_parameters.main(fleet)
    assert found["FiniteDifferences"] == pytest.approx(ode_parameters.TRUE_RATES, rel=0.01)
    assert found["SPSA"] == pytest.approx(ode_parameters.TRUE_RATES, rel=0.05)


@pytest.mark.integration
@pytest.mark.filterwarnings("error:.*cannot be (compiled|vectorized)")
def test_smoother_learns_through_a_compiled_loss(capsys):
    before, after = smoothing.main(["--steps", "30"])
    assert after < before / 3
    assert re.search(r"Tapes: +[1-9][\d,]* samples replayed", capsys.readouterr().out)
