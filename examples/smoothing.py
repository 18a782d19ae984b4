"""Learn to set up Holt-Winters smoothing, with a sequential loss in plain torch.

A network reads two years of monthly CO2 and chooses the smoother's rates and its starting state.
The loss then runs the smoother through the next five years, a month at a time.

Data: CO2 at Mauna Loa, 1958 to 2001, as statsmodels ships it (public domain). From C. D. Keeling
and T. P. Whorf (2004), "Atmospheric CO2 concentrations derived from flask air samples at sites in
the SIO network", Carbon Dioxide Information Analysis Center.
"""

import argparse
import os
import statistics
import time

import torch
from statsmodels.datasets import co2
from torch import nn

import lossfleet

CONTEXT, HORIZON, HELD_OUT = 24, 60, 96  # months
BATCH = 32
TIMED = 5  # steps for each way to run the loss


def smoothing_error(setup, months):
    """The mean squared error of one window's forecasts for a month ahead."""
    alpha, beta, gamma = setup[:3].sigmoid()
    level, trend, *seasons = setup[3:]
    total = torch.zeros(())
    for month, observed in enumerate(months):
        error = observed - (level + trend + seasons[month % 12])
        level = level + trend + alpha * error
        trend = trend + alpha * beta * error
        seasons[month % 12] = seasons[month % 12] + (1 - alpha) * gamma * error
        total += error**2
    return total / len(months)


def plain_loop(setups, windows):
    pairs = zip(setups.cpu(), windows.cpu(), strict=True)
    return torch.stack([smoothing_error(setup, months) for setup, months in pairs]).mean()


def windows(series):
    """Every context and the months that follow it, in ppm above the context's last month."""
    both = series.unfold(0, CONTEXT + HORIZON, 1)
    return (both - both[:, CONTEXT - 1, None]).split([CONTEXT, HORIZON], dim=1)


def main(argv=None):
    """Run the demo, and return the held-out error in ppm, before training and after."""
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument(
        "--steps", type=int, default=150, help="before the timed ones (%(default)s)"
    )
    steps = parser.parse_args(argv).steps

    torch.set_num_threads(1)  # or the trainer's idle threads would spin on the workers' cores
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    monthly = co2.load_pandas().data["co2"].interpolate().resample("MS").mean()
    series = torch.tensor(monthly.to_numpy(), dtype=torch.float32, device=device)
    past, future = windows(series[:-HELD_OUT])
    test_past, test_future = windows(series[-HELD_OUT - CONTEXT :])
    model = nn.Sequential(nn.Linear(CONTEXT, 32), nn.Tanh(), nn.Linear(32, 17)).to(device)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.02)

    def step(criterion):
        rows, start = torch.randint(len(past), (BATCH,)), time.perf_counter()
        loss = criterion(model(past[rows]), future[rows])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return loss.item(), time.perf_counter() - start

    @torch.no_grad()
    def held_out_error():
        return plain_loop(model(test_past), test_future).sqrt().item()

    before = held_out_error()
    with lossfleet.connect() if os.environ.get("LOSSFLEET_ADDRESS") else lossfleet.Fleet() as fleet:
        compiled = fleet.loss(smoothing_error, compile=True)
        for number in range(1, steps + 1):
            loss, _ = step(compiled)
            if number == steps // 2:
                fleet.summary()  # the next one is of steps that have their tape
            if number % 50 == 0:
                print(f"step {number:4}/{steps}  mean squared error {loss:6.3f}", flush=True)
        print(fleet.summary())
        ways = {
            "plain loop": plain_loop,
            "lossfleet": fleet.loss(smoothing_error),
            "lossfleet, vectorized": fleet.loss(smoothing_error, vectorize=True),
            "lossfleet, compiled": compiled,
        }
        # All give the same gradient, so they take turns at training, under the same load.
        turns = [[step(criterion)[1] for criterion in ways.values()] for _ in range(TIMED)]
        medians = [statistics.median(times) for times in zip(*turns, strict=True)]
        share = BATCH / max(1, fleet.workers)
        print(f"Median step, {BATCH} samples of {HORIZON} months, {share:.3g} samples a worker")
        for name, seconds in zip(ways, medians, strict=True):
            print(f"  {name:22}{seconds * 1e3:6.1f} ms {medians[0] / seconds:6.1f}x")
    after = held_out_error()
    print(f"Root mean squared error on the held-out years: {before:.2f} ppm, then {after:.2f}")
    return before, after


if __name__ == "__main__":
    main()
