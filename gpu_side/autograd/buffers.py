"""Writes back the shared buffers that sample 0 changed, as DataParallel keeps replica 0's."""

from typing import Any

import numpy as np

from ...protocol.codec import Array
from ...protocol.torch_internals import buffers_of
from ...protocol.work import ChangedBuffer
from ..inputs.buffer_pool import BufferPool
from ..inputs.call import Call, Originals
from ..inputs.specs import SHARED, dtype_for_fn
from ..inputs.staging import Delivery, deliver
from ..inputs.user_warnings import Once


def write_back(call: Call, originals: Originals, changed: list[ChangedBuffer], once: Once) -> None:
    pairs = zip(call.specs, originals.values, strict=True)
    shared = {spec.key: value for spec, value in pairs if spec.owner == SHARED}
    targets: list[Any] = [
        shared[each.key] if each.key else buffers_of(originals.modules[each.module])[each.name]
        for each in changed
    ]

    def delivery(target: Any, array: Array) -> Delivery | None:
        if isinstance(target, np.ndarray):
            return None
        device = call.device if target is None else target.device
        return Delivery(array.shape, array.dtype, device, lambda into: np.copyto(into, array))

    values = deliver(list(map(delivery, targets, (each.array for each in changed))), BufferPool())
    written = []
    for buffer, target, new in zip(changed, targets, values, strict=True):
        if not buffer.key:
            target = new if target is None else new.to(target)
            buffers_of(originals.modules[buffer.module])[buffer.name] = target
        elif new is not None:
            if target.is_floating_point() and not new.is_floating_point():
                new = new.view(dtype_for_fn(target))  # NumPy lacks its dtype
            # Like batch norm's own update, this leaves the version, and so saved graphs, alone.
            if new.shape == target.shape:
                target.data.copy_(new)
            else:
                target.data = new.to(target)
        elif target.flags.writeable:
            np.copyto(target, buffer.array)
        written.append(target)
    if "buffers" in once:
        return
    names = {
        id(buffer): name
        for module in reversed(originals.modules)
        for name, buffer in module.named_buffers()
    }
    listed = [names.get(id(value), f"one of shape {tuple(value.shape)}") for value in written]
    once.warn(
        "buffers",
        f"fn changed shared buffers: {', '.join(listed)}. Each sample starts from the same ones, "
        "and only sample 0's changes are kept. In the plain loop they would accumulate.",
    )
