"""Keeps what fn logs, as text, for the trainer's handlers.

It stands in for `Logger.callHandlers`: a handler on the root logger would miss loggers that do not
propagate, and could not stop a library's own from printing here what the trainer prints again.
"""

import functools
import logging
import os
import sys
import threading
from collections.abc import Callable
from typing import Any

MOST_RECORDS = 1000  # for each sample
_LONGEST = 10_000
_PLAIN = (bool, int, float, type(None))


class Logs:
    """The records of one ticket.

    `sample` says which one runs now. With `inline`, the handlers here are the trainer's own.
    """

    def __init__(self, sample: Callable[[], int | None], inline: bool) -> None:
        self.records: list[dict[str, Any]] = []
        self.counts: dict[int | None, int] = {}
        self.is_collecting = False  # between tickets, there is no trainer to send records to
        self._usual: Any = logging.Logger.callHandlers
        self._thread = 0
        self._sample, self._inline, self._pid = sample, inline, os.getpid()

    def intercept(self) -> Callable[[], None]:
        """Sees the records of all loggers from now on. Returns what undoes that."""
        cls: Any = logging.Logger
        self._usual, self._thread = cls.callHandlers, threading.get_ident()
        # Not a bound method, which would not be given the logger.
        cls.callHandlers = lambda logger, record: self._handle(logger, record)
        return functools.partial(setattr, cls, "callHandlers", self._usual)

    def _handle(self, logger: logging.Logger, record: logging.LogRecord) -> None:
        is_the_trainers = self._inline and threading.get_ident() != self._thread
        if not self.is_collecting or is_the_trainers or os.getpid() != self._pid:
            self._usual(logger, record)
            return
        sample = self._sample()
        count = self.counts[sample] = self.counts.get(sample, 0) + 1
        if not self._inline:
            _call_own_handlers(logger, record)
        if count > MOST_RECORDS + 1:
            return
        if count > MOST_RECORDS:
            who = "fn" if sample is None else f"sample {sample}"
            text = f"{who} logged over {MOST_RECORDS:,} records, so the rest are cut."
            logger = logging.getLogger("lossfleet")
            record = logger.makeRecord(logger.name, logging.WARNING, __file__, 0, text, (), None)
        vars(record).setdefault("sample", sample)
        if self._inline:
            self._usual(logger, record)
        else:
            self.records.append(_as_text(record))


def _call_own_handlers(logger: logging.Logger | None, record: logging.LogRecord) -> None:
    """Calls the handlers that fn or an initializer has added, unless they only print."""
    while logger:
        for handler in logger.handlers:
            prints = getattr(handler, "stream", None) in (sys.stdout, sys.stderr)
            if record.levelno >= handler.level and not prints:
                handler.handle(record)
        logger = logger.parent if logger.propagate else None


def _as_text(record: logging.LogRecord) -> dict[str, Any]:
    fields = vars(record) | {"args": None, "exc_info": None}
    try:
        fields["msg"] = record.getMessage()
    except Exception as error:
        # In the loop, too, a wrong format is reported and does not raise.
        fields["msg"] = f"{record.msg!r} cannot be formatted: {error}"
    if record.exc_info:
        fields["exc_text"] = logging.Formatter().formatException(record.exc_info)
    return {str(key): each if type(each) in _PLAIN else _cut(each) for key, each in fields.items()}


def _cut(value: object) -> str:
    text = str(value)
    return text[:_LONGEST] + (" [cut]" if len(text) > _LONGEST else "")
