"""Generated programs give the plain loop's values and gradients, or else a signal."""

import random

from groups import assert_matches_loop, regrouping
from programs import compiled, program

from lossfleet.loss_workers.evaluate.vectorize import CannotVectorize


def outcome(generate, number):
    source = generate(random.Random(number))
    if not (made := compiled(source, number, samples=3)):
        return "invalid"
    fn, batch, W = made
    try:
        assert_matches_loop(fn, *batch, shared=[W], way=regrouping, rtol=1e-5, atol=1e-6)
    except CannotVectorize:
        return "alone"
    except Exception as error:
        error.add_note(source)
        raise
    return "together"


def test_generated_programs_match_the_loop():
    outcomes = [outcome(program, number) for number in range(300)]
    assert outcomes.count("together") > 200
    assert outcomes.count("alone") < 20


def indexing(rng):
    """A read or a write of a cube, where each operand is either the sample's own or common."""

    def either(own, common):
        return rng.choice([own, common])

    def part():
        order = either("order", "torch.tensor([2, 0, 1])")
        basic = [":", ":", "1", "1:", "None", "True", "label", "label > 0", "[2, 0, 1]"]
        return rng.choice([*basic, order, order, f"{order}[:, None]", f"{order} > 0"])

    index = ", ".join([*either([], ["..."]), *(part() for _ in range(rng.randint(1, 3)))])
    value = either("x", "W") + rng.choice(["[0, 0]", "[0]", "[0, :1]", "[:, :1]", "[:1]", ""])
    arrays = [either("order", "torch.arange(3)") for _ in range(rng.randint(1, 2))]
    step = rng.choice(
        [
            f"cube = cube[{index}]",
            f"cube[{index}] = {value}",
            f"cube[{index}] = {value}",
            f"cube[{index}] += {value}",
            f"cube.index_put_([{', '.join(arrays)}], {value}, accumulate={either(True, False)})",
        ]
    )
    cube = f"cube = {either('x', 'W')} * torch.arange(1, 4).view(3, 1, 1)"
    return "\n    ".join(
        [
            "def fn(x, label, n, order):",
            cube,
            step,
            "return cube",
        ]
    )


def test_generated_indexing_matches_the_loop():
    outcomes = [outcome(indexing, number) for number in range(600)]
    assert outcomes.count("together") > 300
    assert "alone" not in outcomes
