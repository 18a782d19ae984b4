"""Writes back the shared buffers that sample 0 changed, as DataParallel keeps replica 0's."""

from typing import Any

import numpy as np
import torch

from ...protocol.tensors import dtype_name, to_tensor
from ..inputs.call import Call, Originals
from ..inputs.specs import SHARED, dtype_for_fn
from ..inputs.user_warnings import Once


def write_back(call: Call, originals: Originals, changed: list[list[Any]], once: Once) -> None:
    pairs = zip(call.specs, originals.values, strict=True)
    shared = {spec.key: value for spec, value in pairs if spec.owner == SHARED}
    written = []
    for place, array in changed:
        if type(place) is list:
            module, name = originals.modules[place[0]], place[1]
            old, new = module._buffers[name], to_tensor(array.copy())
            written.append(new.to(call.device) if old is None else new.to(old))
            module._buffers[name] = written[-1]
            continue
        target = shared[place]
        if isinstance(target, torch.Tensor):
            new = to_tensor(array.copy(), dtype_name(dtype_for_fn(target)))
            # Like batch norm's own update, this leaves the version, and so saved graphs, alone.
            if new.shape == target.shape:
                target.data.copy_(new)
            else:
                target.data = new.to(target)
        elif target.flags.writeable:
            np.copyto(target, array)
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
