"""The choices that a loss, a layer or a task is built with."""

import math
import numbers
import re
from dataclasses import dataclass
from typing import Any

from ..protocol.plans import AUTOGRAD, FINITE, IMPORT_NAME, LAYER, LOSS, PERTURBED, RETURNED, VJP
from ..protocol.plans import SPSA as BY_SPSA
from .autograd.defaults import check_default
from .inputs.call import NO_DEFAULT, Options

_IMPORT_NAME = re.compile(IMPORT_NAME)


def check_count(name: str, value: Any, least: int) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be an integer, not {value!r}.")
    if int(value) < least:
        raise ValueError(f"{name} must be at least {least}, not {value}.")
    return int(value)


def check_positive(name: str, value: Any) -> float | None:
    if value is None:
        return None
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number or None, not {value!r}.")
    if not 0 < float(value) < math.inf:
        raise ValueError(f"{name} must be a finite number above 0, or None, not {value}.")
    return float(value)


def check_function(name: str, value: Any) -> None:
    if isinstance(value, str):
        if not _IMPORT_NAME.fullmatch(value):
            raise ValueError(f'{name}={value!r} is not of the form "package.module:name".')
    elif not callable(value):
        raise TypeError(
            f'{name} must be callable, or a string "package.module:name"; it is of type '
            f"{type(value).__name__}."
        )


@dataclass(frozen=True)
class FiniteDifferences:
    """Estimates a gradient by central differences: two evaluations for each input element.

    All evaluations of one sample use that sample's seed, so noise cancels.

    Args:
        eps: the step. By default, the cube root of the dtype's precision times each element's
            size. Give one if ``fn`` is coarser than its inputs, as a solver with a loose tolerance
            is, or changes over distances far below the inputs' size.

    Example::

        >>> estimator = lossfleet.FiniteDifferences()
        >>> criterion = fleet.loss(lambda x: float((x**2).sum()), grad=estimator)
        >>> x = torch.tensor([[1.0, 2.0]], dtype=torch.float64, requires_grad=True)
        >>> criterion(x).backward()
        >>> x.grad.round(decimals=6).tolist()
        [[2.0, 4.0]]
    """

    eps: float | None = None

    def __post_init__(self) -> None:
        check_positive("eps", self.eps)


@dataclass(frozen=True)
class SPSA:
    """Estimates a gradient from random directions: ``2 * draws`` evaluations for each sample.

    The estimate is noisy, but right on average, and its cost does not grow with the input.

    Args:
        eps: the step. The default is as for :class:`FiniteDifferences`, but never below that of
            the tensor's median element, so give the elements of one tensor similar scales.
        draws: how many directions are averaged.

    Example::

        >>> criterion = fleet.loss(lambda x: float(3 * x), grad=lossfleet.SPSA(draws=2))
        >>> x = torch.ones(1, dtype=torch.float64, requires_grad=True)
        >>> criterion(x).backward()
        >>> round(x.grad.item(), 6)
        3.0
    """

    eps: float | None = None
    draws: int = 8

    def __post_init__(self) -> None:
        check_positive("eps", self.eps)
        check_count("draws", self.draws, 1)


@dataclass(frozen=True)
class Perturbed:
    """Smooths a discrete solver, whose true gradient is zero, by noise on its inputs.

    The result is the mean of ``fn`` over ``draws`` noisy copies of the ``argnums`` inputs, under
    ``no_grad`` too. The gradient is an unbiased estimate of that of ``fn``'s expected value. The
    draws spread over all workers, and backward solves nothing again.

    Args:
        sigma: the deviation of the normal noise. It must be enough to change the solver's choice
            now and then.
        draws: how many copies of each sample are solved.

    Example::

        >>> choose = fleet.layer(lambda x: x == x.max(), grad=lossfleet.Perturbed(1.0, draws=64))
        >>> scores = torch.zeros(1, 3, requires_grad=True)
        >>> choose(scores)[0, 0].backward()
        >>> scores.grad.argmax().item()
        0
    """

    sigma: float
    draws: int = 16

    def __post_init__(self) -> None:
        if isinstance(self.sigma, bool) or not isinstance(self.sigma, numbers.Real):
            raise TypeError(f"sigma must be a number, not {self.sigma!r}.")
        if not 0 < float(self.sigma) < math.inf:
            raise ValueError(f"sigma must be a finite number above 0, not {self.sigma}.")
        check_count("draws", self.draws, 1)


def choose(
    kind: str,
    numpy: bool,
    timeout: float | None,
    on_error: str,
    grad: Any = AUTOGRAD,
    argnums: Any = 0,
    default: Any = NO_DEFAULT,
    **own: Any,
) -> Options:
    """Checks a builder's arguments. `own` has those of this kind of call alone."""
    arguments = {"numpy": numpy, "timeout": timeout, "on_error": on_error, **own}
    _check_skipping(kind, on_error, default)
    if default is not NO_DEFAULT:
        own["default"] = arguments["default"] = check_default(kind, default)
    if kind == LOSS:
        _check_choice("reduction", own["reduction"], ("mean", "sum", "none"))
    if kind in (LOSS, LAYER):
        arguments |= {"grad": grad, "argnums": argnums}
        own |= _source(kind, grad, numpy)
        if own.get("compile") and own.get("vectorize"):
            raise ValueError(
                "compile=True and vectorize=True cannot be used together. lossfleet.check says "
                "which of them suits this fn and this fleet."
            )
        if own.get("compile") and "source" in own:
            raise ValueError(
                f'compile=True needs grad="autograd", not {grad!r}: a tape holds only torch\'s own '
                "operations, and those of their backward."
            )
        if own.get("vectorize") and "source" in own:
            raise ValueError(
                f'vectorize=True needs grad="autograd", not {grad!r}: only torch\'s own operations '
                "can run for several samples at once."
            )
        several = isinstance(argnums, (tuple, list))
        each = tuple(
            check_count("argnums", number, 0) for number in (argnums if several else [argnums])
        )
        if not each or len(set(each)) < len(each):
            raise ValueError(f"argnums must name one or more arguments, each once, not {argnums}.")
        own["argnums"] = each if several else each[0]
    timeout, skip = check_positive("timeout", timeout), on_error == "skip"
    return Options(kind, bool(numpy), timeout, skip, arguments=arguments, **own)


def _source(kind: str, grad: Any, numpy: bool) -> dict[str, Any]:
    if isinstance(grad, type) and issubclass(grad, (FiniteDifferences, SPSA)):
        raise TypeError(f"pass an instance: grad={grad.__name__}().")
    if grad is Perturbed:
        raise TypeError("pass an instance: grad=Perturbed(sigma).")
    if isinstance(grad, Perturbed):
        return {"source": PERTURBED, "sigma": float(grad.sigma), "draws": int(grad.draws)}
    if isinstance(grad, FiniteDifferences):
        return {"source": FINITE, "eps": check_positive("eps", grad.eps)}
    if isinstance(grad, SPSA):
        return {"source": BY_SPSA, "eps": check_positive("eps", grad.eps), "draws": int(grad.draws)}
    if kind == LAYER and (callable(grad) or _IMPORT_NAME.fullmatch(str(grad))):
        return {"source": VJP}
    if kind == LOSS and grad == RETURNED:
        return {"source": RETURNED}
    written = 'grad="returned"' if kind == LOSS else "a vjp function as grad"
    others = f"{written}, grad=FiniteDifferences(), grad=SPSA() or grad=Perturbed(sigma)"
    if grad != AUTOGRAD:
        raise ValueError(f'a {kind} takes grad="autograd", {others}; not {grad!r}.')
    if numpy:
        raise ValueError(f"autograd cannot see through NumPy. With numpy=True, pass {others}.")
    return {}


def _check_skipping(kind: str, on_error: str, default: Any) -> None:
    _check_choice("on_error", on_error, ("raise", "skip"))
    if default is not NO_DEFAULT and on_error != "skip":
        raise ValueError('default is the result of a skipped sample, so it needs on_error="skip".')
    if default is NO_DEFAULT and on_error == "skip" and kind == LAYER:
        raise ValueError(
            'with on_error="skip", a layer needs an output for a failed sample. Pass default=0.0, '
            "or a default in the form of one output."
        )


def _check_choice(name: str, value: Any, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be {' or '.join(map(repr, choices))} here, not {value!r}.")


FiniteDifferences.__module__ = SPSA.__module__ = Perturbed.__module__ = "lossfleet"
