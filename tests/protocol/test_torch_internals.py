"""The private names of torch that lossfleet uses."""

import re
from pathlib import Path

import pytest
import torch

from lossfleet import FleetError
from lossfleet.protocol import torch_internals


def test_this_torch_has_every_private_name():
    lacking = []
    for name in torch_internals.NAMES:
        try:
            getattr(torch_internals, name)
        except FleetError as error:
            lacking.append(str(error))
    assert lacking == []


def test_no_other_file_spells_out_a_private_name():
    home = Path(torch_internals.__file__).resolve()
    private = re.compile(r"(?<![\"'\w.])torch(\.\w+)*(\.| import )_[A-Za-z]")
    sides = [home.parents[1] / side for side in ("gpu_side", "loss_workers", "protocol")]
    files = [file for side in sides for file in side.rglob("*.py")]
    assert home in files
    assert [file for file in files if file != home and private.search(file.read_text())] == []


def test_private_attributes_hold_what_the_public_interface_shows():
    model = torch.nn.Sequential(norm := torch.nn.BatchNorm1d(2))
    assert torch_internals.parameters_of(norm).keys() == dict(norm.named_parameters()).keys()
    assert torch_internals.buffers_of(norm).keys() == dict(norm.named_buffers()).keys()
    assert list(torch_internals.submodules_of(model).values()) == [norm]
    before = torch_internals.version_of(norm.running_mean)
    assert torch_internals.version_of(norm.running_mean.add_(1)) == before + 1
    assert not torch_internals.forward_mode_is_on()
    with torch.autograd.forward_ad.dual_level():
        assert torch_internals.forward_mode_is_on()


def test_name_that_torch_lacks_is_spelled_out(monkeypatch):
    monkeypatch.setitem(torch_internals.NAMES, "gone", "torch._C:_gone")
    with pytest.raises(FleetError, match=r"needs torch\._C\._gone, which torch 2\.\d+"):
        _ = torch_internals.gone
