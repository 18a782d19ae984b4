"""Forecast four years of atmospheric CO2 with a soft-DTW loss that runs on a fleet.

The model trains on a GPU when there is one. The loss is sequential, so each sample goes to a CPU
worker: on this machine, or on the node that LOSSFLEET_ADDRESS names.

Data: weekly CO2 at Mauna Loa, 1958 to 2001, as statsmodels ships it (public domain). From
C. D. Keeling and T. P. Whorf (2004), "Atmospheric CO2 concentrations derived from flask air
samples at sites in the SIO network", Carbon Dioxide Information Analysis Center.
"""

import argparse
import os
import statistics
import time
from pathlib import Path

import numpy as np
import torch
from matplotlib.figure import Figure
from soft_dtw import BATCH, HORIZON, soft_dtw
from statsmodels.datasets import co2
from torch import nn

import lossfleet

YEAR = 52  # weeks
CONTEXT = 3 * YEAR
HELD_OUT = 2 * HORIZON  # the last weeks of the series, which training never sees
SCALE = 3.0  # ppm, about the amplitude of the yearly cycle
GAMMA = 0.1


def repeat_last_year(past):
    return past[:, -YEAR:].repeat(1, HORIZON // YEAR)


class Forecaster(nn.Module):
    """Maps CONTEXT weeks to the next HORIZON, as a correction to the last year repeated.

    Soft-DTW forgives a shift in time, so a network left to itself draws the right cycles in the
    wrong months. Starting from the last year keeps it in phase.
    """

    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(CONTEXT, 64), nn.Tanh(), nn.Linear(64, HORIZON))

    def forward(self, past):
        return repeat_last_year(past) + self.net(past - past.mean(1, keepdim=True))


class PlainLoop(torch.autograd.Function):
    """The same loss without lossfleet, one sample after another, to compare step times with."""

    @staticmethod
    def forward(ctx, pred, target):
        pairs = zip(pred.detach().cpu().numpy(), target.cpu().numpy(), strict=True)
        values, gradients = zip(*(soft_dtw(p, t, GAMMA) for p, t in pairs), strict=True)
        ctx.save_for_backward(torch.from_numpy(np.stack(gradients)).to(pred) / len(pred))
        return pred.new_tensor(np.mean(values))

    @staticmethod
    def backward(ctx, grad_output):
        return grad_output * ctx.saved_tensors[0], None


def load_series():
    """Return the weekly series in ppm, with its 59 missing weeks interpolated."""
    return co2.load_pandas().data["co2"].interpolate()


def windows(weeks):
    """Cut a series into every pair of CONTEXT weeks and the HORIZON weeks that follow."""
    return weeks.unfold(0, CONTEXT + HORIZON, 1).split([CONTEXT, HORIZON], dim=1)


def train(model, fleet, past, future, steps):
    """Train the model, and return the median seconds of a step: (fleet, plain loop)."""
    criterion = fleet.loss(soft_dtw, grad="returned", numpy=True)
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)

    print("Starting the workers and compiling the loss", flush=True)
    criterion(future[:BATCH], future[:BATCH], gamma=GAMMA)
    PlainLoop.apply(future[:1], future[:1])
    print(f"Model on {past.device}, loss on {fleet.workers} CPU workers", flush=True)

    fleet_times, plain_times, losses = [], [], []
    for step in range(1, steps + 1):
        # The two give the same gradient, so the plain loop can take one step in ten. That times
        # both under the same load.
        plain = step % 10 == 1
        rows = torch.randint(len(past), (BATCH,))
        start = time.perf_counter()
        pred, target = model(past[rows]), future[rows]
        loss = PlainLoop.apply(pred, target) if plain else criterion(pred, target, gamma=GAMMA)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        scheduler.step()
        losses.append(loss.item())  # waits for the GPU, so the time below is the whole step's
        (plain_times if plain else fleet_times).append(time.perf_counter() - start)
        if step % 50 == 0 or step in (1, steps):
            print(f"step {step:4}/{steps}  soft-DTW {statistics.mean(losses):7.2f}", flush=True)
            losses.clear()
    return statistics.median(fleet_times), statistics.median(plain_times)


def naive_forecasts(past):
    """Return two baselines: the last year repeated, and the same with the recent yearly rise."""
    repeated = repeat_last_year(past)
    rise = (past[:, YEAR:] - past[:, :-YEAR]).mean(1, keepdim=True)
    years_ahead = torch.arange(HORIZON, device=past.device) // YEAR + 1
    return {"last year repeated": repeated, "last year plus trend": repeated + rise * years_ahead}


def plot(series, forecasts, path):
    """Draw two successive forecasts, which together cover the held-out weeks."""
    figure = Figure(figsize=(10, 4.5), layout="constrained")
    axes = figure.subplots()
    dates = series.index[-HELD_OUT:]
    axes.plot(series.iloc[-HELD_OUT - CONTEXT :], color="black", linewidth=1, label="measured")
    for color, (name, forecast) in zip(("C3", "C7", "C0"), forecasts.items(), strict=True):
        for start in (0, HORIZON):
            axes.plot(
                dates[start : start + HORIZON],
                forecast[start].cpu().numpy() * SCALE,
                color=color,
                linewidth=2 if name == "model" else 0.8,
                label=None if start else name,
            )
    for start in (0, HORIZON):
        axes.axvline(dates[start], color="black", linestyle=":", linewidth=1)
    axes.set_title("CO$_2$ at Mauna Loa: held-out years, forecast from each dotted line")
    axes.set_ylabel("ppm")
    axes.legend(loc="upper left")
    figure.supxlabel("Data: Keeling and Whorf (2004)", x=0.99, ha="right", fontsize="small")
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=120)


def main(argv=None):
    """Run the demo, and return each forecast's error on the held-out weeks, in ppm."""
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=700, help="training steps (%(default)s)")
    parser.add_argument(
        "--output", type=Path, default="out/forecast.png", help="the plot's file (%(default)s)"
    )
    parser.add_argument("--device", choices=["cpu", "cuda"], help="the model's (a GPU, if any)")
    args = parser.parse_args(argv)
    if args.device == "cuda" and not torch.cuda.is_available():
        parser.error("--device cuda: torch finds no GPU")
    if args.steps < 2:
        parser.error("--steps must be at least 2: one for the plain loop and one for the fleet")

    # After each parallel operation the trainer's OpenMP threads spin for some milliseconds, on the
    # very cores that local workers are about to need. A model this small gains nothing from them.
    torch.set_num_threads(1)
    torch.manual_seed(0)
    device = args.device or ("cuda" if torch.cuda.is_available() else "cpu")
    series = load_series()
    weeks = torch.tensor(series.to_numpy() / SCALE, dtype=torch.float32, device=device)
    model = Forecaster().to(device)

    with lossfleet.connect() if os.environ.get("LOSSFLEET_ADDRESS") else lossfleet.Fleet() as fleet:
        fleet_time, plain_time = train(model, fleet, *windows(weeks[:-HELD_OUT]), args.steps)
    print(f"\nMedian step, {BATCH} samples of {HORIZON} weeks")
    print(f"  {'plain loop':22}{plain_time * 1e3:6.1f} ms")
    print(f"  {'lossfleet':22}{fleet_time * 1e3:6.1f} ms, {plain_time / fleet_time:.2f}x as fast")

    past, future = windows(weeks[-HELD_OUT - CONTEXT :])
    with torch.no_grad():
        forecasts = {"model": model(past), **naive_forecasts(past)}
    errors = {name: (f - future).abs().mean().item() * SCALE for name, f in forecasts.items()}
    print(f"Mean absolute error on the {HELD_OUT // YEAR} held-out years")
    for name, error in errors.items():
        print(f"  {name:22}{error:6.2f} ppm")
    plot(series, forecasts, args.output)
    print(f"Plot saved to {args.output}")
    return errors


if __name__ == "__main__":
    main()
