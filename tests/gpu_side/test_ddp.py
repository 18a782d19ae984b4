"""Two ranks under torchrun. Run as a script, this file is the program of each rank."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

import lossfleet
from lossfleet.protocol.machine.cores import default_workers

pytestmark = pytest.mark.integration

RANKS = 2


class Model(nn.Module):
    def __init__(self, fleet=None):
        super().__init__()
        torch.manual_seed(0)
        self.body, self.middle, self.head = nn.Linear(3, 3), nn.Linear(3, 3), nn.Linear(3, 1)
        self.criterion = fleet and fleet.loss(of_one_sample)
        self.middle = fleet.layer(self.middle) if fleet else self.middle

    def forward(self, x):
        hidden = self.middle(self.body(x))
        if self.criterion is None:
            return torch.stack([of_one_sample(each, self.head) for each in hidden]).mean()
        return self.criterion(hidden, head=self.head)


def of_one_sample(hidden, head):
    return head(hidden.cumsum(0).tanh()).square().sum()


def trained(model, rank=slice(None)):
    batches = torch.randn(3, RANKS, 4, 3, generator=torch.Generator().manual_seed(1))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for batch in batches:
        optimizer.zero_grad()
        model(batch[rank].reshape(-1, 3)).backward()
        optimizer.step()
    return nn.utils.parameters_to_vector(model.parameters()).tolist()


def refusal(call):
    with pytest.raises(ValueError) as caught:
        call()
    return str(caught.value)


def one_rank(address, key_file, folder):
    rank = int(os.environ["RANK"])
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=RANKS)
    with lossfleet.Fleet() as local, lossfleet.connect(address, key_file=key_file) as remote:
        wrapper, x = DistributedDataParallel(Model(local)), torch.ones(2, 3)
        found = {
            "workers": [local.workers, remote.workers],
            "local": trained(wrapper, rank),
            "remote": trained(
                DistributedDataParallel(Model(remote), find_unused_parameters=True), rank
            ),
            "refusals": [
                refusal(lambda: local.loss(wrapper)(x)),
                refusal(lambda: local.loss(of_one_sample)(x, head=wrapper)),
                refusal(lambda: local.loss(of_one_sample)(x, [wrapper] * 2)),
                refusal(lambda: local.loss(lambda x: wrapper(x))(x)),
            ],
        }
    Path(folder, f"{rank}.json").write_text(json.dumps(found))
    dist.destroy_process_group()


@pytest.fixture(scope="module")
def ranks(node, key_file, tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    torchrun = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={RANKS}"]
    # torchrun's TCP stores listen on every interface, whatever their address, so it gets none.
    loopback = [
        "--rdzv-backend=c10d",
        "--rdzv-conf=store_type=file",
        f"--rdzv-endpoint={folder}/rendezvous",
        "--local-addr=127.0.0.1",
    ]
    subprocess.run(
        [*torchrun, *loopback, __file__, node.address, key_file, folder],
        env={
            **os.environ,
            "GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0",
            "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1",
        },
        check=True,
    )
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(RANKS)]


def test_ranks_divide_the_local_cores_and_share_a_node(ranks):
    assert [rank["workers"] for rank in ranks] == [[max(1, default_workers(1) // RANKS), 2]] * RANKS


@pytest.mark.parametrize("kind", ["local", "remote"])
def test_gradients_of_calls_inside_forward_are_averaged(ranks, kind):
    assert_close([rank[kind] for rank in ranks], [trained(Model())] * RANKS, rtol=1e-5, atol=1e-6)


def test_wrapper_itself_is_refused_wherever_it_is_passed(ranks):
    assert all("pass a submodule" in text for rank in ranks for text in rank["refusals"])


if __name__ == "__main__":
    one_rank(*sys.argv[1:])
