"""What `check` returns."""

import math
from dataclasses import dataclass

_WORTH_AN_OPTION = 1.2  # times the speed without it


@dataclass(frozen=True)
class Trial:
    """What one option, such as ``vectorize``, does for this call."""

    option: str
    seconds: float | None  # None if the option was set already, or cannot run
    obstacle: str  # the line of fn that stops the option, and why; or ""
    without_it: str  # what the samples then do


@dataclass(frozen=True)
class Agreement:
    """How well two random estimates of the gradient agree."""

    cosine: float  # NaN if one of them is zero
    draws: int  # of each
    enough_draws: int  # about how many would give a cosine of 0.9


@dataclass(frozen=True)
class Report:
    """Errors are relative to the largest value. The gradient's is None if none was checked."""

    samples: int
    value_error: float
    changed: tuple[str, ...]  # the paths of what the loop changes and the fleet does not
    gradient_error: float | None = None
    loop_seconds: float = math.nan
    fleet_seconds: float = math.nan
    trials: tuple[Trial, ...] = ()
    workers: int = 0
    inconclusive: tuple[int, ...] = ()  # the samples that finite differences could not judge
    eps: float | None = None  # a better step for `FiniteDifferences`, if there is one
    agreement: Agreement | None = None

    @property
    def speedup(self) -> float:
        return self.loop_seconds / self.fleet_seconds

    @property
    def best_option(self) -> str | None:
        """The name of the option to use at this many samples a worker; None if none gains."""
        times = {each.option: each.seconds for each in self.trials if not each.obstacle}
        gains = {name: self.fleet_seconds / seconds for name, seconds in times.items() if seconds}
        best = max(gains, key=gains.__getitem__, default=None)
        return best if best and gains[best] >= _WORTH_AN_OPTION else None

    @property
    def vectorized_seconds(self) -> float | None:
        """None if ``vectorize=True`` is set already, or cannot be."""
        return next((each.seconds for each in self.trials if each.option == "vectorize"), None)

    @property
    def obstacle(self) -> str | None:
        """What prevents vectorizing."""
        found = (each.obstacle for each in self.trials if each.option == "vectorize")
        return next(found, None) or None

    def __str__(self) -> str:
        gradient = "not checked (no input requires grad, or SPSA estimates it)"
        if len(self.inconclusive) == self.samples:
            gradient = "unknown"
        elif self.gradient_error is not None:
            gradient = f"{self.gradient_error:.1e}"
        lines = [
            self._headline(),
            f"value error:    {self.value_error:.1e}",
            f"gradient error: {gradient}",
            f"plain loop:     {1000 * self.loop_seconds:.2f} ms",
            f"fleet:          {1000 * self.fleet_seconds:.2f} ms",
            self._on_speed(),
            *map(self._on_trial, self.trials),
            self._on_best_option(),
            *self._on_gradient(),
        ]
        return "\n".join(filter(None, lines))

    def _headline(self) -> str:
        if not self.changed:
            return f"{self.samples} samples agree with the plain loop."
        return (
            f"{self.samples} samples agree with the plain loop, but the loop changes state "
            f"that the fleet does not: {listed(self.changed)}. That is harmless for a cache. "
            "Whatever you read after the call, such as an auxiliary loss, fn must return."
        )

    def _on_speed(self) -> str:
        if self.speedup >= 1:
            return f"The fleet is {self.speedup:.2f} times as fast as the plain loop."
        return (
            f"The fleet is slower than the plain loop: {self.speedup:.2f} times its speed. "
            "Samples this cheap do not pay for the round trip, or the cores are busy."
        )

    def _on_trial(self, trial: Trial) -> str:
        if trial.obstacle:
            return f"With {trial.option}=True, the samples {trial.without_it}: {trial.obstacle}"
        if not trial.seconds:
            return ""
        return (
            f"With {trial.option}=True it takes {1000 * trial.seconds:.2f} ms: "
            f"{self.fleet_seconds / trial.seconds:.2f} times the speed that it has without."
        )

    def _on_best_option(self) -> str:
        if not any(each.seconds for each in self.trials):
            return ""
        share = self.samples / max(1, self.workers)
        advice = f"use {self.best_option}=True" if self.best_option else "neither option pays"
        if self.best_option == "compile":
            advice += ". It speeds up once a worker has run some tens of samples of each shape"
        return f"At {share:.3g} sample{'s' * (share != 1)} a worker, {advice}."

    def _on_gradient(self) -> list[str]:
        lines = []
        if self.inconclusive:
            lines.append(
                f"The test of the gradient against finite differences was inconclusive for "
                f"{len(self.inconclusive)} of {self.samples} samples: at every step, fn's values "
                "are too noisy or too coarse. Tighten the solver's tolerance, print more digits, "
                "or pass float64 inputs. A discrete fn with a surrogate gradient looks the same."
            )
        if self.eps:
            lines.append(f"For a closer estimate, pass FiniteDifferences(eps={self.eps:g}).")
        if agreement := self.agreement:
            lines.append(_on_agreement(agreement))
        return lines


def _on_agreement(agreement: Agreement) -> str:
    if math.isnan(agreement.cosine):
        return "Two estimates of the gradient cannot be compared, because one is zero or infinite."
    found = (
        f"Two estimates of the gradient, with draws={agreement.draws}, have a cosine of "
        f"{agreement.cosine:.2f}."
    )
    if agreement.enough_draws <= agreement.draws:
        return f"{found} That many draws will do."
    return (
        f"{found} About draws={agreement.enough_draws} would give 0.9; fewer may still train, "
        "since the noise averages out over samples and steps."
    )


def listed(paths: tuple[str, ...]) -> str:
    return ", ".join(paths[:8]) + (f" and {len(paths) - 8} more" if len(paths) > 8 else "")
