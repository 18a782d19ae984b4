"""`imap`: lazy, ordered and bounded, with the results of `map`."""

import itertools
import random
import time
import warnings

import pytest
import torch

import lossfleet


def test_results_and_draws_are_those_of_map(fleet):
    def fn(n, x, scale):
        return n * scale[0].item() + x.item(), random.random(), torch.rand(()).item()

    x, scale = torch.arange(700.0), torch.ones(2)
    torch.manual_seed(1)
    expected, state = fleet.map(fn, range(700), x, scale=scale), torch.get_rng_state()
    torch.manual_seed(1)
    with warnings.catch_warnings(action="error"):
        assert list(fleet.imap(fn, iter(range(700)), x, scale=scale)) == expected
    assert torch.equal(torch.get_rng_state(), state)
    assert list(fleet.imap(abs, [])) == []


def test_endless_input_is_read_only_a_little_ahead(fleet):
    read = []
    results = fleet.imap(abs, (read.append(n) or -n for n in itertools.count()))
    assert not read
    for n in range(3000):
        assert next(results) == n and len(read) <= n + 256 * max(1, fleet.workers)


def test_workers_go_on_while_the_loop_is_busy_and_stop_when_it_breaks(local, tmp_path):
    tqdm = pytest.importorskip("tqdm").tqdm

    def fn(n):
        (tmp_path / str(n)).touch()
        time.sleep(0.1)

    for _ in tqdm(local.imap(fn, range(1000))):
        while not (tmp_path / "4").exists():
            time.sleep(0.01)
        break
    local.map(time.sleep, [0.2] * 2)
    begun = set(tmp_path.iterdir())
    local.map(time.sleep, [0.2] * 2)
    assert set(tmp_path.iterdir()) == begun and len(begun) <= 8


def test_error_comes_in_its_turn_and_counts_from_the_start(fleet):
    found = []
    with pytest.raises(lossfleet.SampleError, match="sample 37 failed") as caught:
        found.extend(fleet.imap(lambda n: 1 / (n - 37), range(100)))
    assert len(found) == caught.value.index == 37
    with pytest.raises(ZeroDivisionError):
        caught.value.replay()


def test_skipped_samples_yield_their_errors_even_in_a_row(fleet):
    task = fleet.task(lambda n: 1 / n, on_error="skip")
    with pytest.warns(UserWarning, match="skipped"):
        *errors, last = task.imap([0] * 9 + [2])
    assert [error.index for error in errors] == list(range(9)) and last == 0.5


def test_inputs_error_follows_the_results_before_it(inline):
    found = []
    with pytest.raises(ValueError, match="shorter"):
        found.extend(inline.imap(pow, range(9), [2] * 5))
    assert found == [0, 1, 4, 9, 16]


@pytest.mark.parametrize("arguments", [(), ({"a": [1]},), ("ab",), (3,)])
def test_wrong_arguments_are_refused_at_once(inline, arguments):
    with pytest.raises(TypeError):
        inline.imap(abs, *arguments)
