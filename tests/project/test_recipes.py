"""The manual's recipes, taken from its pages, against the plain loop or another library.

Those that need heavy packages are in `heavy_recipes.py`.
"""

from pathlib import Path

import manual
import numpy as np
import pytest
import torch
from plain import assert_same, loop
from torch.testing import assert_close


def test_every_recipe_has_a_test():
    here = Path(__file__)
    tests = here.read_text() + here.with_name("heavy_recipes.py").read_text()
    assert [each for each in manual.sections("recipes.md") if f'run("{each}"' not in tests] == []


def test_micro_batches_of_unequal_sizes_give_the_whole_batchs_gradient(fleet):
    recipe = manual.run("Keeping the GPU busy", fleet, page="training.md")
    model, x, y = torch.nn.Linear(3, 2), torch.randn(10, 3), torch.randn(10, 2)
    expected = torch.autograd.grad(loop(torch.dist, model(x), y).mean(), [*model.parameters()])
    recipe.overlapped_backward(model, fleet.loss(torch.dist), x, y)
    assert_close([each.grad for each in model.parameters()], expected)


@pytest.mark.slow
def test_each_surrogate_gradient_halves_a_discrete_solvers_regret(local):
    recipe = manual.run("A discrete solver", local)
    true_costs = recipe.true_costs
    spo_plus = local.loss(recipe.spo_plus, reduction="sum", grad="returned", numpy=True)

    def paid(costs):
        chosen = np.stack([recipe.solve(each) for each in costs.detach().numpy()])
        return (torch.from_numpy(chosen) * true_costs).sum()

    for objective in [
        lambda costs: (recipe.smoothed(costs) * true_costs).sum(),
        lambda costs: (recipe.exact(costs) * true_costs).sum(),
        lambda costs: spo_plus(costs, true_costs),
    ]:
        costs = recipe.costs.detach().clone().requires_grad_()
        optimizer = torch.optim.Adam([costs], lr=0.05)
        for _ in range(30):
            optimizer.zero_grad()
            objective(costs).backward()
            optimizer.step()
        best = paid(true_costs)
        assert paid(costs) - best < (paid(recipe.costs) - best) / 2


@pytest.mark.slow
def test_detrs_loss_reaches_every_decoder_layer_as_in_the_loop(local):
    recipe = manual.run("DETR's matching", local)
    total = sum(
        recipe.set_loss({key: value[image][None] for key, value in output.items()}, target)[0]
        for output in recipe.outputs
        for image, target in enumerate(recipe.targets)
    )
    inputs = [each for output in recipe.outputs for each in output.values()]
    assert_close(recipe.total, total)
    assert_close([each.grad for each in inputs], torch.autograd.grad(total / 7, inputs))


def test_molecules_cut_apart_give_the_gradient_of_the_concatenated_ones(local):
    recipe = manual.run("Graphs or molecules that come concatenated", local)
    mean = recipe.strain(recipe.positions, recipe.bonds) / 3
    assert_close(recipe.positions.grad, *torch.autograd.grad(mean, recipe.positions))


@pytest.mark.slow
def test_a_simulators_true_rates_are_found(local):
    recipe = manual.run("A simulator's parameters, fitted across experiments", local)
    assert recipe.rates.tolist() == pytest.approx([1.5, 0.5], abs=0.01)


def test_a_command_line_solver_gets_the_gradient_of_its_formula(local):
    recipe = manual.run("A command-line solver", local)
    assert_close(recipe.shapes.grad, 2 * recipe.shapes / len(recipe.shapes))


@pytest.mark.slow
def test_jax_loss_gives_torchs_value_gradient_and_aux(fleet):
    jax = pytest.importorskip("jax")
    recipe = manual.run("A JAX function", fleet)
    pred, target = recipe.pred, recipe.target
    loss, aux = recipe.criterion(pred, target)
    assert_same(loss, (pred - target).cosh().log().sum(1).mean(), [pred])
    assert_close(aux["worst"].float(), (pred - target).abs().amax(1))

    def vjp(grad_output, output, x):
        return grad_output * jax.numpy.cos(x)

    sine = fleet.layer(lambda x: jax.numpy.sin(x), grad=vjp, numpy=True)
    assert_same(sine(pred), pred.sin(), [pred])
    [halves] = fleet.map(lambda n: jax.numpy.ones(n, "bfloat16"), [2])
    assert halves.tolist() == [1, 1]


@pytest.mark.slow
def test_a_factorization_on_each_worker_gives_the_dense_solvers_gradient(local):
    recipe = manual.run("An object that does not pickle", local)
    matrix = recipe.diags([-1.0, 2.0, -1.0], [-1, 0, 1], shape=(50, 50)).toarray()
    solutions = torch.linalg.solve(torch.from_numpy(matrix), recipe.loads.double().T)
    assert_close(recipe.loads.grad, *torch.autograd.grad(solutions.square().mean(), recipe.loads))


def test_an_answer_that_breaks_its_checker_earns_the_default_reward(local):
    with pytest.warns(UserWarning, match="1 of 4"):
        recipe = manual.run("Rewards for a language model", local)
    assert recipe.rewards.tolist() == [1, 0, 0, 1]
    assert list(recipe.pending.skipped) == [2]
