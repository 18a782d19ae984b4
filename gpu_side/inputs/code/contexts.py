"""Warns of the contexts around a call that may change the loop's result, and stay in the trainer.

Torch's own are left alone: they choose a device, count, trace or save memory. Its switches follow
the trainer (`protocol/settings`), and `modules.py` sends what ``parametrize.cached()`` holds.
"""

from ....protocol.torch_internals import (
    dispatch_mode_count,
    dispatch_modes,
    function_mode_count,
    function_modes,
    top_saved_tensors_hooks,
)
from ..user_warnings import Once
from .ownership import is_own


def any_is_open() -> bool:
    """Whether `warn_of` could find anything. It costs a plain call next to nothing."""
    return bool(function_mode_count() or dispatch_mode_count() or top_saved_tensors_hooks(True))


def warn_of(once: Once, differentiates: bool) -> None:
    """Warns of open contexts that workers lack. `differentiates`: autograd runs there."""
    for mode in (*function_modes(), *dispatch_modes()):
        if not type(mode).__module__.startswith("torch."):
            once.warn(
                "torch mode",
                f"{type(mode).__name__} is active around this call, but workers run fn without "
                "it. If it changes results, enter it inside fn; if not, make the call outside it.",
            )
    hooks = top_saved_tensors_hooks(True) if differentiates else None
    # A library's hooks offload or recompute. The user's own may also round or replace.
    if any(is_own(getattr(hook, "func", hook).__module__) for hook in hooks or ()):
        once.warn(
            "saved tensors hooks",
            "your saved_tensors_hooks are active around this call, but do not see what fn saves "
            "on the workers. If they change gradients, enter them inside fn; if not, make the "
            "call outside them.",
        )
