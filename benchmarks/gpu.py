"""A model on a GPU with the sequential loss: the fleet, and the loop on the CPU and on the GPU."""

import json
import sys
import time
from pathlib import Path

import torch
from torch import Tensor, nn

import lossfleet

from . import losses, report
from .gpu_setup import why_cuda_fails
from .race import speed, summarise
from .results import Figure, Options, Result

TARGET_CORES = 16


def measure(
    fleet: lossfleet.Fleet, device: torch.device, samples: int, steps: int, rounds: int
) -> Result:
    """The contenders take turns. Raises if their gradients differ."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 512), nn.Tanh(), nn.Linear(512, 8)).to(device)

    def loop(pred: Tensor, target: Tensor) -> Tensor:
        return torch.stack(list(map(losses.recurrence_error, pred, target))).mean()

    criteria = {
        "loop on the CPU": lambda pred, target: loop(pred.cpu(), target.cpu()),
        "loop on the GPU": loop,
        "lossfleet": fleet.loss(losses.recurrence_error),
    }
    seconds: dict[str, list[float]] = {name: [] for name in criteria}
    for _ in range(1 + rounds):
        x, target = torch.randn(samples, steps, 8).to(device), torch.randn(samples, 8).to(device)
        gradients = []
        for name, criterion in criteria.items():
            model.zero_grad()
            torch.accelerator.synchronize()
            began = time.perf_counter()
            criterion(model(x), target).backward()
            torch.accelerator.synchronize()
            seconds[name].append(time.perf_counter() - began)
            gradients.append(model[0].weight.grad.cpu())
            torch.testing.assert_close(gradients[-1], gradients[0], rtol=1e-3, atol=1e-4)
    # The first round has started the workers and loaded the kernels.
    timings = {name: summarise(times[1:]) for name, times in seconds.items()}
    target_speed = 14 if fleet.workers == TARGET_CORES else None
    figures = [
        Figure(
            "speed over the loop on the CPU", speed(timings, "loop on the CPU"), "x", target_speed
        ),
        Figure("speed over the loop on the GPU", speed(timings, "loop on the GPU"), "x"),
    ]
    description = f"a model's step on {samples} sequences of {steps}, {fleet.workers} workers"
    return Result("gpu", description, figures, timings)


def main() -> None:
    if cause := why_cuda_fails():
        sys.exit(cause)
    torch.set_num_threads(1)
    with lossfleet.Fleet() as fleet:
        result = measure(fleet, torch.device("cuda"), samples=256, steps=100, rounds=10)
        options = Options(fleet.workers, tuple(result.timings))
    report.write_json(path := Path("out/gpu.json"), options, {"gpu": [result]})
    print(report.markdown("gpu", [result]))
    written = json.loads(path.read_text())
    for name, value in (written["hardware"] | written["versions"]).items():
        if value:
            print(f"{name}: {value}")


if __name__ == "__main__":
    main()
