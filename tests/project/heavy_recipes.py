"""The recipes that need the extra `recipes`. Only `make recipes` collects this file."""

import manual
import pytest
import torch
from plain import loop
from torch.testing import assert_close


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_a_convex_layer_gives_the_gradient_of_cvxpylayers_own_batch(fleet):
    recipe = manual.run("A convex layer", fleet)
    [projected] = recipe.build_projection()(recipe.points)
    [expected] = torch.autograd.grad(projected.square().sum(), recipe.points)
    assert expected.abs().max() > 0.1
    assert_close(recipe.points.grad, expected, atol=1e-3, rtol=1e-3)


def test_lightning_ends_with_the_plain_loops_weights(local):
    recipe = manual.run("Lightning", local)

    # The same seed gives the same data and first weights as the recipe's.
    torch.manual_seed(0)
    x, targets, net = torch.randn(64, 8), torch.randn(64, 20), torch.nn.Linear(8, 20)
    optimizer = torch.optim.SGD(net.parameters(), lr=0.01)
    for rows in 2 * [slice(0, 32), slice(32, 64)]:
        optimizer.zero_grad()
        losses = loop(lambda *sample: recipe.sample_loss(*sample)[0], net(x[rows]), targets[rows])
        losses.mean().backward()
        optimizer.step()
    assert_close(recipe.model.net.state_dict(), net.state_dict())


def test_hugging_faces_trainer_accumulates_the_gradient_of_the_models_own_loss(local):
    recipe = manual.run("Hugging Face's `Trainer`", local)
    assert recipe.trainer.state.global_step == 2

    # Without dropout, which the seed that a call draws would shift.
    recipe.config.hidden_dropout_prob = recipe.config.attention_probs_dropout_prob = 0.0
    recipe.args.optim, recipe.args.learning_rate, recipe.args.max_grad_norm = "sgd", 0.1, 0

    def trained(**options):
        torch.manual_seed(0)
        model = type(recipe.model)(recipe.config)
        trainer = type(recipe.trainer)(model, recipe.args, train_dataset=recipe.data, **options)
        return trainer.train().training_loss, model.state_dict()

    # Two batches of 8 that accumulate are one batch of 16.
    ours = trained(compute_loss_func=recipe.compute_loss)
    recipe.args.gradient_accumulation_steps, recipe.args.per_device_train_batch_size = 1, 16
    assert_close(ours, trained(), atol=1e-5, rtol=1e-5)
