"""What `check` returns."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Report:
    """Errors are relative to the largest value. The gradient's is None if none was checked."""

    samples: int
    value_error: float
    gradient_error: float | None
    loop_seconds: float
    fleet_seconds: float
    changed: tuple[str, ...]  # the paths of what the loop changes and the fleet does not
    vectorized_seconds: float | None  # None if vectorize=True is set already, or cannot be
    obstacle: str | None  # to vectorizing

    @property
    def speedup(self) -> float:
        return self.loop_seconds / self.fleet_seconds

    def __str__(self) -> str:
        gradient = "not checked (no input requires grad, or SPSA estimates it)"
        if self.gradient_error is not None:
            gradient = f"{self.gradient_error:.1e}"
        lines = [
            f"{self.samples} samples agree with the plain loop.",
            f"value error:    {self.value_error:.1e}",
            f"gradient error: {gradient}",
            f"plain loop:     {1000 * self.loop_seconds:.2f} ms",
            f"fleet:          {1000 * self.fleet_seconds:.2f} ms",
            f"The fleet is {self.speedup:.2f} times as fast as the plain loop."
            if self.speedup >= 1
            else f"The fleet is slower than the plain loop: {self.speedup:.2f} times its speed. "
            "Samples this cheap do not pay for the round trip, or the cores are busy.",
        ]
        if self.changed:
            lines[0] = (
                f"{self.samples} samples agree with the plain loop, but the loop changes state "
                f"that the fleet does not: {listed(self.changed)}. That is harmless for a cache. "
                "Whatever you read after the call, such as an auxiliary loss, fn must return."
            )
        if self.obstacle:
            lines.append(f"With vectorize=True, the samples run one at a time: {self.obstacle}")
        elif seconds := self.vectorized_seconds:
            lines.append(
                f"With vectorize=True it takes {1000 * seconds:.2f} ms: "
                f"{self.fleet_seconds / seconds:.2f} times the speed that it has without."
            )
        return "\n".join(lines)


def listed(paths: tuple[str, ...]) -> str:
    return ", ".join(paths[:8]) + (f" and {len(paths) - 8} more" if len(paths) > 8 else "")
