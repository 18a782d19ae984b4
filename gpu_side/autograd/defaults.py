"""The `default=` of a call: the constant that stands for the result of a failed sample."""

import functools
import numbers
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from ...protocol.plans import LOSS, TASK
from ..inputs import staging
from ..inputs.batch.containers import as_it_is_now
from ..inputs.call import Call
from ..inputs.specs import CPU

_NUMBERS = (numbers.Number, np.bool_)


def check_default(kind: str, default: object) -> Any:
    """A copy of the user's value, in the form that the functions below take. A wrong one raises."""
    if kind == TASK:
        return as_it_is_now(default)
    if kind == LOSS:
        return _check_loss(default)
    if default is None or isinstance(default, str):
        raise _wrong_for_a_layer(default)
    return _map_leaves(default, _check_leaf)


def _check_loss(default: object) -> float:
    number = _check_leaf(default) if isinstance(default, (torch.Tensor, np.ndarray)) else default
    if isinstance(number, torch.Tensor) and number.numel() == 1:
        number = number.item()
    if not isinstance(number, (numbers.Real, np.bool_)):
        raise TypeError(f"the default of a loss must be one real number, not {default!r:.80}.")
    return float(number)


def _check_leaf(value: object) -> Any:
    if isinstance(value, torch.Tensor) and value.layout == torch.strided:
        if value.requires_grad:
            raise ValueError("default is a constant, and would get no gradient. Detach it.")
        return value.to(CPU, copy=True)
    if isinstance(value, np.ndarray) and value.dtype.kind in "biufc":
        return torch.from_numpy(np.array(value, order="C"))
    if isinstance(value, _NUMBERS):
        return value.item() if isinstance(value, np.generic) else value
    raise _wrong_for_a_layer(value)


def _wrong_for_a_layer(value: object) -> TypeError:
    return TypeError(
        "the default of a layer must be a number, or have the form of one sample's output: a "
        f"tensor or array, or a tuple or dict of them. It is or holds {value!r:.80}."
    )


def check_fit(call: Call, output: object) -> None:
    """Raises unless the default can be stacked with that output of a sample.

    So a wrong default shows at the first call, rather than at the first failure.
    """
    _fitted(call.options.default, output)


def layer_outputs(call: Call, survivors: Sequence[object], count: int) -> list[Any]:
    """The outputs of `count` failed samples, given those of the samples that succeeded."""
    default = call.options.default
    if isinstance(default, _NUMBERS):
        _check_shape_is_known(default, survivors)
    if survivors and (call.options.stack or isinstance(default, _NUMBERS)):
        output = _fitted(default, survivors[0])
    else:
        output = _map_leaves(default, functools.partial(_unfitted, call))
    output = _map_leaves(output, lambda tensor: staging.to_device(tensor, call.device))
    return [_map_leaves(output, torch.clone) for _ in range(count)]


def with_zero_gradients(call: Call, result: object, inputs: Sequence[torch.Tensor]) -> Any:
    """The result of a call in which every sample failed, joined to its trainable inputs."""
    # The graph of a shared tensor that no sample needs may have been freed long ago.
    keys = (call.specs[at].key for at in call.trainable)
    safe = [each for key, each in zip(keys, inputs, strict=True) if key not in call.plan.computed]
    # The sum of no elements is zero even for an input of NaNs, and so is its gradient.
    zeros = [each[None][:0].sum().real.float().to(call.device) for each in safe or inputs]
    if not zeros:
        return result
    zero = torch.stack(zeros).sum()

    def joined(tensor: torch.Tensor) -> torch.Tensor:
        is_inexact = tensor.is_floating_point() or tensor.is_complex()
        return tensor + zero.to(tensor.dtype) if is_inexact else tensor

    return _map_leaves(result, joined)


def _check_shape_is_known(number: object, survivors: Sequence[object]) -> None:
    forms = {repr(_map_leaves(output, form_of)) for output in survivors}
    if len(forms) != 1:
        cause = "their shapes differ" if forms else "every sample failed"
        raise ValueError(
            f"default={number} fills an output like those of the other samples, but {cause}. Give "
            "default in the form of an output, such as torch.zeros(shape)."
        )


def _fitted(default: object, output: object) -> Any:
    """The default with the output's containers and dtypes, on the CPU."""
    if isinstance(default, _NUMBERS):
        number = _tensor(default)
        return _map_leaves(output, lambda like: _cast(number, like).expand(like.shape).clone())
    return _matched(default, output, "")


def _matched(default: object, output: object, path: str) -> Any:
    if isinstance(output, torch.Tensor):
        if (
            isinstance(default, (torch.Tensor, *_NUMBERS))
            and _tensor(default).shape == output.shape
        ):
            return _cast(_tensor(default), output)
    elif isinstance(output, dict):
        if isinstance(default, dict) and default.keys() == output.keys():
            return {key: _matched(default[key], output[key], f"{path}[{key!r}]") for key in output}
    elif isinstance(output, (list, tuple)):
        if isinstance(default, (list, tuple)) and len(default) == len(output):
            items = [_matched(default[at], each, f"{path}[{at}]") for at, each in enumerate(output)]
            return _sequence_like(output, items)
    elif type(default) is type(output) and default == output:
        return output
    raise ValueError(
        f"default{path} has {form_of(default)}, but a sample's output{path} has "
        f"{form_of(output)}. Give default the form of one output, or make it one Python number."
    )


def _cast(tensor: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    """To the other's dtype, which may round the values but not change them."""
    if like.is_complex():
        return tensor.to(like.dtype)
    if not tensor.is_complex():
        cast = tensor.to(like.dtype)
        if like.is_floating_point() or torch.equal(cast.to(tensor.dtype), tensor):
            return cast
    raise ValueError(
        f"default has a value that an output of dtype {like.dtype} cannot hold. Give it in the "
        "form of an output, with a value for each tensor."
    )


def _unfitted(call: Call, value: object) -> torch.Tensor:
    """With no output to go by, the dtype is what it would be if fn had returned the value."""
    tensor = _tensor(value).to(call.number_dtype) if type(value) is float else _tensor(value)
    dtype = (tensor.is_floating_point() and call.half) or tensor.dtype
    return tensor.to(staging.dtype_on(call.device, dtype))


def _tensor(value: object) -> torch.Tensor:
    return value if isinstance(value, torch.Tensor) else torch.from_numpy(np.array(value))


def form_of(value: object) -> str:
    """Words for an output, which are the same for those that can be stacked."""
    if isinstance(value, torch.Tensor):
        return f"shape {tuple(value.shape)}"
    if isinstance(value, dict):
        return f"a dict with the keys {sorted(value, key=repr)}"
    return f"a sequence of {len(value)}" if isinstance(value, (list, tuple)) else repr(value)


def _map_leaves(value: object, change: Callable[[Any], Any]) -> Any:
    """A copy of an output's containers. None and strings stay, as they do when it is stacked."""
    if isinstance(value, dict):
        return {key: _map_leaves(item, change) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return _sequence_like(value, [_map_leaves(item, change) for item in value])
    return value if value is None or isinstance(value, str) else change(value)


def _sequence_like(sequence: Sequence[object], items: list[Any]) -> Any:
    make: Any = getattr(sequence, "_make", type(sequence))
    return make(items)
