"""torch 2.11 warns of a new sparse tensor once in a process, so each test has its own."""

import scripts

PRELUDE = """
import warnings, torch, lossfleet
fleet = lossfleet.Fleet(0)
warnings.simplefilter("error")
"""

GRADIENT = """
table = torch.nn.Embedding(3, 1, sparse=True)
fleet.loss(lambda at: table(at).sum(), reduction="sum")(torch.tensor([1, 2, 2])).backward()
print(table.weight.grad.to_dense().tolist())
"""

CONSTANT = """
mask = torch.eye(2).to_sparse()
print(fleet.map(lambda x: (mask @ x).tolist(), torch.ones(1, 2)))
"""


def test_a_sparse_gradient_arrives_without_a_warning():
    assert scripts.output(PRELUDE + GRADIENT) == "[[0.0], [1.0], [2.0]]\n"


def test_a_sparse_constant_travels_without_a_warning():
    assert scripts.output(PRELUDE + CONSTANT) == "[[1.0, 1.0]]\n"
