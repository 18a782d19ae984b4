"""Makes the calls that `check` needs: the user's own, and the same with something changed."""

import dataclasses
from collections.abc import Callable
from typing import Any

from ...protocol import seeding
from ..client.history import History
from ..inputs.call import NO_DEFAULT, Options, draw_seed
from .fleet_run import FleetRun
from .state import State


@dataclasses.dataclass(frozen=True)
class Caller:
    """A loss or layer with its arguments. Every call that it makes gets the same seed."""

    x: Any
    batch: tuple[Any, ...]
    keywords: dict[str, Any]
    batch_state: State  # as it was before any call

    @property
    def options(self) -> Options:
        """The user's, but a sample that fails raises."""
        options: Options = self.x.options
        return dataclasses.replace(options, skip=False, default=NO_DEFAULT, audit=False)

    def submit(
        self, options: Options | None = None, history: History | None = None
    ) -> tuple[FleetRun, Callable[[], object]]:
        """Starts a call. Returns it, and a function that waits for it to succeed."""
        x = type(self.x)(self.x.fleet, self.x.fn, options or self.options, self.x.vjp)
        x.history = history or History()
        with seeding.restored():
            pending = x.submit(*self.batch, **self.keywords)
        if not (running := pending._running):
            raise ValueError("check needs a batch with at least one sample.")
        return FleetRun(running.forward, running.request), pending.result

    def run(self, options: Options | None = None, history: History | None = None) -> FleetRun:
        run, finish = self.submit(options, history)
        finish()
        return run

    def run_again(self, options: Options | None = None, seed: int = 0) -> FleetRun:
        """As `run`, from the batch as it first was. Each `seed` above 0 gives other draws."""
        self.batch_state.restore()
        with seeding.restored():
            for _ in range(seed):
                draw_seed()
            return self.run(options)
