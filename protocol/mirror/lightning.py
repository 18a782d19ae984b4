"""What a `LightningModule` has on a worker in place of its trainer."""

import warnings
from typing import Any

# They change from step to step, so they travel in a tensor, in this order. The program then stays
# the same, and a tape depends on one only if fn has read it.
COUNTERS = ("current_epoch", "global_step")
CONSTANTS = (
    "max_epochs",
    "max_steps",
    "global_rank",
    "local_rank",
    "node_rank",
    "world_size",
    "is_global_zero",
    "training",
    "sanity_checking",
)


class TrainerStandIn:
    """Has the counters and constants of Lightning's trainer. Any other attribute warns.

    `counters` is a module whose buffer `value` holds the `COUNTERS`.
    """

    # With this, a subclass's `log` that calls Lightning's gets a warning rather than an error.
    barebones = True

    def __init__(self, counters: Any, constants: dict[str, Any]) -> None:
        self._counters = counters
        vars(self).update(constants)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(f"Lightning's trainer has no attribute {name!r} on a worker")
        if name in COUNTERS:
            return int(self._counters.value[COUNTERS.index(name)])
        empty: list[Any] | None = [] if name in ("loggers", "callbacks") else None
        warnings.warn(
            f"fn uses `{name}` of Lightning's trainer, but the trainer does not travel, so on a "
            f"worker that is {empty}. Use it in training_step, and pass values to fn as keywords.",
            stacklevel=2,
        )
        return empty


def log(name: str, *_: Any, **__: Any) -> None:
    """Stands in for `LightningModule.log`."""
    warnings.warn(
        f"fn calls self.log({name!r}), but Lightning's trainer does not travel, so nothing is "
        "logged. Return the value with has_aux=True, and log it in training_step.",
        stacklevel=2,
    )
