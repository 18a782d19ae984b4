"""A group uses vmap's rule for an operation only where that is known to give the loop's answer."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
import scripts
import torch
import torch.nn.functional as F
from groups import assert_matches_loop, together
from plain import loop
from torch import nn
from torch._C._functorch import is_batchedtensor
from torch.overrides import handle_torch_function, has_torch_function_unary
from torch.testing import assert_close

import lossfleet


@pytest.mark.slow
def test_listed_operations_pass_the_quick_sweep():
    support = Path(__file__).parents[3] / "support"
    command = sys.executable, "-m", "sweep", "--quick"
    swept = subprocess.run(command, cwd=support, capture_output=True, text=True)
    assert swept.returncode == 0, swept.stderr
    trials, operations, _ = map(int, re.findall(r"\d+", swept.stdout))
    assert trials > 1000 and operations > 400


def test_an_unknown_operation_sees_one_sample_at_a_time():
    seen = []

    def unknown(x):
        if has_torch_function_unary(x):
            return handle_torch_function(unknown, (x,), x)
        seen.append(is_batchedtensor(x))
        return x.sin()

    x = torch.randn(4, 3)
    assert_close(together(unknown, x), x.sin())
    assert seen == [False] * 4


@pytest.mark.parametrize("addmm", [torch.addmm, torch.ops.aten.addmm, torch.ops.aten.addmm.default])
def test_a_factor_of_zero_hides_a_nan(addmm):
    x, old = torch.randn(4, 3, 3, requires_grad=True), torch.zeros(4, 3, 3)
    old[2] = torch.nan
    assert_matches_loop(lambda x, old: addmm(old, x, x, beta=0), x, old)


def test_a_label_out_of_range_names_its_sample(local):
    criterion = local.loss(lambda x, label: x @ F.one_hot(label, 4).float(), vectorize=True)
    with pytest.raises(lossfleet.SampleError) as caught:
        criterion(torch.randn(8, 4), torch.tensor([0, 1, 7, 3, 3, 0, 1, 2]))
    assert caught.value.index == 2


@pytest.mark.filterwarnings("ignore:.*one at a time", "ignore:.*nested tensors")
@pytest.mark.parametrize("mask_check", [True, False])
def test_an_encoder_takes_the_path_that_it_takes_alone(local, mask_check):
    block = nn.TransformerEncoderLayer(8, 2, 16, 0.0, batch_first=True)
    net = nn.TransformerEncoder(block, 1, mask_check=mask_check).eval()

    def fn(x, padding):
        return net(x[None], src_key_padding_mask=padding[None])

    layer = local.layer(fn, vectorize=True)
    x, padding = torch.randn(8, 6, 8), torch.zeros(8, 6, dtype=torch.bool)
    with torch.no_grad():
        layer(x, padding)
        padding[2, 3:] = True
        assert_close(layer(x, padding), loop(fn, x, padding))


def test_a_private_name_that_torch_lacks_stops_only_vectorized_calls():
    source = """
        import torch, lossfleet
        from lossfleet.protocol import torch_internals

        torch_internals.NAMES["vmap_level"] = "torch._C:_gone"
        fleet, x = lossfleet.Fleet(0), torch.ones(4, 2)
        print(fleet.loss(torch.sum)(x).item())
        try:
            fleet.loss(torch.sum, vectorize=True)(x)
        except lossfleet.FleetError as error:
            print("needs torch._C._gone" in str(error))
    """
    assert scripts.output(source).split() == ["2.0", "True"]
