"""Sets aside what the trainer has switched on around a call, for samples that run in it."""

import contextlib
from collections.abc import Iterator

import torch

from ...protocol import seeding, torch_internals


@contextlib.contextmanager
def set_aside_surroundings() -> Iterator[None]:
    """Within it, a sample runs as on a worker. Afterwards the generators too are as before."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(seeding.restored())
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.autocast("cpu", enabled=False))
        # Such as checkpointing's, which would throw away what fn's own graph saves.
        while hooks := torch_internals.top_saved_tensors_hooks(False):
            torch_internals.pop_saved_tensors_hooks()
            stack.callback(torch_internals.push_saved_tensors_hooks, *hooks)
        if torch.get_default_device().type != "cpu":
            stack.enter_context(torch.device("cpu"))
        yield
