"""The fleet: where a user starts."""

import contextlib
import os
import re
from collections.abc import Callable, Generator, Iterable, Iterator
from pathlib import Path
from typing import Any, Self, TypeVar

import torch

from ..protocol.errors import FleetError
from ..protocol.machine import system
from ..protocol.machine.cores import default_workers
from ..protocol.machine.memory import TRAINER, Arena
from ..protocol.module_names import module_names
from ..protocol.plans import LAYER, LOSS, TASK, VJP
from .calls import Layer, Loss, Task, code_of
from .client.client import Client, Driver
from .client.links.local import LocalTransport
from .client.reports.timeline import Slice, write_trace
from .client.thread import ClientThread
from .compiler import opaque
from .inputs.call import NO_DEFAULT
from .inputs.constants import make_handle
from .inputs.handles import Handle
from .options import SPSA, FiniteDifferences, Perturbed, check_count, check_function, choose

Function = Callable[..., Any] | str
Model = TypeVar("Model", bound=torch.nn.Module)


class Fleet:
    """Persistent CPU workers on this machine. It returns at once; the first call waits for them.

    Args:
        workers: how many. By default the cores that this process may use, divided by ``threads``
            and by the ranks that torchrun, Lightning or ``mp.spawn`` has started on this machine.
            With 0, samples run in this process, where ``pdb`` works but timeouts and crash
            handling do not.
        threads: compute threads in each worker.
        retries: how often a sample runs again after it has killed its worker.
        initializer: a callable, ``"package.module:name"``, or the name of a module to import. It
            runs once in each worker, replacements included, before this fleet's code is loaded.
        preload: names of modules to import once, before the workers are forked. They then share
            that memory, and a replacement is ready at once. It has no effect with no workers.

    Example::

        >>> with lossfleet.Fleet(2) as fleet:
        ...     fleet.map(lambda x, power: x**power, [1, 2, 3], power=2)
        [1, 4, 9]
    """

    # A fleet that came out of a pickle has none.
    _client: Client | None = None

    def __init__(
        self,
        workers: int | None = None,
        *,
        threads: int = 1,
        retries: int = 2,
        initializer: Function | None = None,
        preload: str | Iterable[str] = (),
    ) -> None:
        threads, retries = check_count("threads", threads, 1), check_count("retries", retries, 0)
        count = default_workers(threads) if workers is None else check_count("workers", workers, 0)
        modules = module_names("preload", preload)
        if count == 0:
            from .client.inline import Inline

            self._adopt(Inline(threads), retries, initializer)
            return
        system.fill_standard_descriptors()
        arena = Arena(TRAINER)
        driver = ClientThread(
            lambda poller: LocalTransport(poller, count, threads, modules, arena), arena
        )
        self._adopt(driver, retries, initializer)

    def _adopt(self, driver: Driver, retries: int, initializer: Function | None) -> Self:
        self._client = Client(driver, retries)
        try:
            if initializer is not None:
                if not (isinstance(initializer, str) and re.fullmatch(r"\w+(\.\w+)*", initializer)):
                    check_function("initializer", initializer)
                handle = make_handle(driver.store, initializer, factory=True, initializer=True)
                driver.store.initializer = handle
                self._client.at_close.append(handle.close)
        except BaseException:
            self.close()
            raise
        return self

    @property
    def workers(self) -> int:
        """The number of workers now known."""
        return self._client.workers if self._client else 0

    def loss(
        self,
        fn: Function,
        *,
        reduction: str = "mean",
        grad: str | FiniteDifferences | SPSA | Perturbed = "autograd",
        argnums: int | tuple[int, ...] = 0,
        numpy: bool = False,
        timeout: float | None = None,
        on_error: str = "raise",
        default: Any = NO_DEFAULT,
        compile: bool = False,
        vectorize: bool = False,
        has_aux: bool = False,
        check_finite: bool = False,
        audit: bool = False,
    ) -> Loss:
        """An ``nn.Module`` that evaluates a per-sample loss on the workers.

        Calling it splits positional arguments into samples, and gives keywords to every sample.
        Its ``submit`` method does the same, and returns a :class:`Pending` at once.

        Args:
            fn: returns one sample's loss. A callable, or ``"package.module:name"``.
            reduction: ``"mean"``, ``"sum"``, or ``"none"`` for one value a sample.
            grad: ``"autograd"``; ``"returned"`` if ``fn`` returns ``(value, gradient)``; or
                :class:`FiniteDifferences`, :class:`SPSA` or :class:`Perturbed`.
            argnums: the positional arguments that get gradients, unless ``grad="autograd"``.
            numpy: give ``fn`` NumPy arrays in place of tensors.
            timeout: seconds for one sample.
            on_error: ``"raise"``, or ``"skip"`` to warn and leave a failed sample out.
            default: with ``"skip"``, a failed sample's value, which counts in the mean or sum.
            compile: record one sample's operations, and replay them in native code for later
                samples. Where that could change the answer, they run as they are, with a warning.
                It needs the extra ``compile`` on the workers' machines.
            vectorize: run ``fn`` once for a group of samples of equal shapes, as ``torch.vmap``
                would. Where that could change the answer, they run one at a time, with a warning.
            has_aux: ``fn`` returns ``(value, aux)``, and so does the call. ``aux`` is plain data
                with no gradient. Its numbers come back as tensors with one element a sample.
            check_finite: a NaN or an infinity in a sample's value or gradient is its failure.
            audit: calls 1, 2, 4... 256, and then every 256th, also run one sample in this process.
                If its value or a gradient differs from the worker's, one warning says so.

        Example::

            >>> criterion = fleet.loss(lambda pred, target: (pred - target).abs().sum())
            >>> pred = torch.ones(2, 3, requires_grad=True)
            >>> criterion(pred, torch.zeros(2, 3)).backward()
            >>> pred.grad[0].tolist()
            [0.5, 0.5, 0.5]
        """
        own = {"has_aux": bool(has_aux), "check_finite": bool(check_finite)}
        own |= {"compile": bool(compile), "vectorize": bool(vectorize), "audit": bool(audit)}
        options = choose(
            LOSS, numpy, timeout, on_error, grad, argnums, default, reduction=reduction, **own
        )
        return Loss(self, fn, options)

    def layer(
        self,
        fn: Function,
        *,
        batch_dims: int = 1,
        stack: bool = True,
        grad: Function | FiniteDifferences | SPSA | Perturbed = "autograd",
        argnums: int | tuple[int, ...] = 0,
        numpy: bool = False,
        timeout: float | None = None,
        on_error: str = "raise",
        default: Any = NO_DEFAULT,
        compile: bool = False,
        vectorize: bool = False,
        has_aux: bool = False,
        check_finite: bool = False,
        audit: bool = False,
    ) -> Layer:
        """An ``nn.Module`` that applies a per-sample function in the middle of a network.

        The arguments not listed here are as for :meth:`loss`.

        Args:
            fn: returns one sample's tensor, or a tuple or dict of them.
            batch_dims: how many leading dimensions count samples.
            stack: stack the outputs. With False, return a list with one output a sample.
            grad: ``"autograd"``; a function ``vjp(grad_output, output, *sample, **shared)`` that
                returns the gradients for ``argnums``; or an estimator.
            default: a failed sample's output, which ``on_error="skip"`` needs. It has the form of
                an output, or is a number that fills one.

        Example::

            >>> layer = fleet.layer(lambda signal: signal.cumsum(0), batch_dims=2)
            >>> layer(torch.ones(4, 3, 5)).shape
            torch.Size([4, 3, 5])
        """
        own = {"batch_dims": check_count("batch_dims", batch_dims, 1), "stack": bool(stack)}
        own |= {"has_aux": bool(has_aux), "check_finite": bool(check_finite)}
        own |= {"compile": bool(compile), "vectorize": bool(vectorize), "audit": bool(audit)}
        options = choose(LAYER, numpy, timeout, on_error, grad, argnums, default, **own)
        return Layer(self, fn, options, grad if options.source == VJP else None)

    def task(
        self,
        fn: Function,
        *,
        numpy: bool = False,
        timeout: float | None = None,
        on_error: str = "raise",
        default: Any = NO_DEFAULT,
    ) -> Task:
        """A callable that returns ``fn``'s plain-data results in sample order, with no gradient.

        The arguments are as for :meth:`loss`. A skipped sample's place holds its error, or else
        the ``default``, which may be None.

        Example::

            >>> fleet.task(lambda x: int(x.argmax()))(torch.eye(3))
            [0, 1, 2]
        """
        return Task(self, fn, choose(TASK, numpy, timeout, on_error, default=default))

    @opaque
    def map(self, fn: Function, /, *batch: Any, **shared: Any) -> list[Any]:
        """``fleet.task(fn)(*batch, **shared)``. Every keyword goes to ``fn``."""
        task = self.task(fn)
        task.history = self._running().history_for((TASK, code_of(fn)), warned=True)
        return task(*batch, **shared)

    def imap(
        self, fn: Function, /, *iterables: Iterable[Any], **shared: Any
    ) -> Generator[Any, None, None]:
        """As :meth:`map`, but it reads its inputs lazily, and yields the results in order.

        It holds at most 256 samples for each worker. Its work stops when it is closed or dropped.

        Example::

            >>> import itertools
            >>> squares = fleet.imap(lambda n: n**2, itertools.count())
            >>> list(itertools.islice(squares, 4))
            [0, 1, 4, 9]
            >>> squares.close()
        """
        return self.task(fn).imap(*iterables, **shared)

    def share(self, obj: Any) -> Handle:
        """A handle to a constant that is sent once to each node. ``fn`` must not change it.

        Example::

            >>> table = fleet.share({"a": 1, "b": 2})
            >>> fleet.map(lambda key, table: table[key], ["b", "a"], table=table)
            [2, 1]
        """
        return make_handle(self._running().store, obj, factory=False)

    def per_worker(self, factory: Function) -> Handle:
        """A handle to an object that each worker builds once, by calling ``factory()``.

        The object's ``close()``, if it has one, runs when the handle is dropped or the fleet
        closes.

        Example::

            >>> import sqlite3
            >>> db = fleet.per_worker(lambda: sqlite3.connect(":memory:"))
            >>> fleet.map(lambda n, db: db.execute("select ? + 1", [n]).fetchone(), [1], db=db)
            [(2,)]
        """
        check_function("factory", factory)
        return make_handle(self._running().store, factory, factory=True)

    def attach(self, model: Model) -> Model:
        """Makes every loss, layer and task in ``model`` use this fleet, and returns ``model``.

        A model from ``torch.load`` needs this, since a saved model holds no workers.

        Example::

            >>> import pickle
            >>> saved = pickle.dumps(torch.nn.Sequential(fleet.layer(torch.nn.ReLU())))
            >>> fleet.attach(pickle.loads(saved))(torch.tensor([-1.0, 2.0])).tolist()
            [0.0, 2.0]
        """
        if not isinstance(model, torch.nn.Module):
            raise TypeError(f"attach takes an nn.Module, not a {type(model).__name__}.")
        for module in model.modules():
            for holder in [module, *(v for v in vars(module).values() if isinstance(v, Task))]:
                names = [name for name, value in vars(holder).items() if isinstance(value, Fleet)]
                vars(holder).update(dict.fromkeys(names, self))
                if isinstance(holder, (Loss, Layer, Task)):
                    holder.history = None
        return model

    def stats(self) -> dict[str, Any]:
        """Counts and times since the fleet started, in total and under ``"nodes"``."""
        return (self._client or self._running()).statistics.stats()

    def summary(self) -> str:
        """A few lines on the calls since the last summary, start-up aside.

        They say how busy the workers were, how long the trainer waited, what limits a step, and
        what to change.
        """
        return (self._client or self._running()).statistics.summary()

    @contextlib.contextmanager
    def trace(self, path: str | os.PathLike[str]) -> Iterator[None]:
        """Writes a timeline of the trainer and the workers, which Perfetto opens."""
        statistics, timeline = self._running().statistics, list[Slice]()
        # A path that cannot be written should fail now, not after the work.
        Path(path).expanduser().touch()
        statistics.timelines = [*statistics.timelines, timeline]
        try:
            yield
        finally:
            statistics.timelines = [
                other for other in statistics.timelines if other is not timeline
            ]
            write_trace(path, timeline)

    def close(self) -> None:
        """Ends local workers; remote nodes live on. It is safe to repeat, and runs at exit."""
        if self._client:
            self._client.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<lossfleet.Fleet with {self.workers} workers>"

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self

    def __copy__(self) -> Self:
        return self

    def __getstate__(self) -> None:
        """Nothing that is saved holds a key or a socket."""

    def _running(self) -> Client:
        if self._client is None:
            raise FleetError(
                "this fleet is a copy, loaded from a file or sent to another process, and has no "
                "workers. Give a loaded model new ones with lossfleet.Fleet().attach(model). "
                "A fleet cannot be used inside fn."
            )
        self._client.check_open()
        return self._client


Fleet.__module__ = "lossfleet"
