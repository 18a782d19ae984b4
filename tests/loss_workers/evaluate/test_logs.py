"""What fn logs reaches the trainer's handlers."""

import logging

import pytest

import lossfleet


def test_records_keep_their_logger_level_text_and_sample(fleet, caplog):
    def fn(n):
        logging.getLogger("solver.inner").log(30 + n, "%d of %s", n, {3}, extra={"gap": n / 2})

    fleet.map(fn, range(6))
    assert caplog.record_tuples == [("solver.inner", 30 + n, f"{n} of {{3}}") for n in range(6)]
    found = [(each.sample, each.gap, each.funcName) for each in caplog.records]
    assert found == [(n, n / 2, "fn") for n in range(6)]


def test_the_trainers_level_decides(fleet, caplog):
    def fn(n):
        logging.getLogger("solver").info("%d iterations", n)

    for level in (logging.WARNING, logging.INFO, logging.ERROR):
        with caplog.at_level(level, "solver"):
            fleet.map(fn, [level])
    assert caplog.messages == ["20 iterations"]


def test_failed_sample_still_logs_with_its_traceback(fleet, caplog):
    def fn(n):
        try:
            return 1 / n
        except ZeroDivisionError:
            logging.getLogger("solver").exception("giving up")
            raise

    with pytest.raises(lossfleet.SampleError):
        fleet.map(fn, [1, 0])
    assert caplog.messages == ["giving up"] and "ZeroDivisionError" in caplog.text


def test_flood_is_cut_and_says_so(fleet, caplog):
    def fn(count):
        for _ in range(count):
            logging.getLogger("solver").warning("again")

    fleet.map(fn, [5000, 2])
    cut = "sample 0 logged over 1,000 records, so the rest are cut."
    assert caplog.messages == ["again"] * 1000 + [cut] + ["again"] * 2


def test_logger_that_does_not_propagate_reaches_both_sides_handlers(local, caplog, monkeypatch):
    def fn(_):
        logger, handler, seen = logging.getLogger("apart"), logging.Handler(), []
        handler.emit, logger.handlers, logger.propagate = seen.append, [handler], False
        logger.warning("x" * 20_000)
        return len(seen)

    monkeypatch.setattr(logging.getLogger("apart"), "handlers", [caplog.handler])
    monkeypatch.setattr(logging.getLogger("apart"), "propagate", False)
    assert local.map(fn, [0]) == [1]
    assert caplog.messages == ["x" * 10_000 + " [cut]"]
