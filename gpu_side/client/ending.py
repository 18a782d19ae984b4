"""How a request ended. Any thread may end it, and any may wait for that."""

import threading
import time

from . import interrupts


class Ending:
    """Success or an error, decided once."""

    def __init__(self) -> None:
        self._outcomes: list[BaseException | None] = []
        # Not a Condition: Ctrl-C can leave one of those locked, and the client would then hang.
        self._gate = threading.Lock()
        self._gate.acquire()

    def settle(self, error: BaseException | None) -> bool:
        """Ends the request, with None for success. Returns whether this ending counts."""
        self._outcomes.append(error)
        is_first = self._outcomes[0] is error
        if is_first:
            try:  # noqa: SIM105
                self._gate.release()
            except RuntimeError:
                pass  # It has been settled with the same error before.
        return is_first

    @property
    def done(self) -> bool:
        return bool(self._outcomes)

    @property
    def error(self) -> BaseException | None:
        return self._outcomes[0] if self._outcomes else None

    def wait(self, seconds: float) -> bool:
        """Returns whether the request has ended in that time."""
        deadline = time.monotonic() + seconds
        while not self._outcomes and (left := deadline - time.monotonic()) > 0:
            # The gate opens for one waiter. Any other sees the outcome a moment later.
            interrupts.acquire(self._gate, min(left, 0.1))
        return bool(self._outcomes)
