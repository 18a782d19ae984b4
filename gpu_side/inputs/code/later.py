"""The forms in which a pickle says how to build something on a worker."""

from collections.abc import Callable
from typing import Any, TypeAlias

# As `__reduce__` returns it: a function and its arguments; then, as far as needed, a state, list
# items, dict items, and the function that sets the state.
Reduced: TypeAlias = tuple[Any, ...]


class Later:
    """Pickles as a call, which the worker makes while it loads."""

    __slots__ = ("reduced",)

    def __init__(self, function: Callable[..., Any], *arguments: object) -> None:
        self.reduced: Reduced = function, arguments

    def __reduce__(self) -> Reduced:
        return self.reduced
