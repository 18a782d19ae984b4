"""What `fleet.share` and `fleet.per_worker` return."""

from typing import Any, Self

from .parts import Part, Store


class Handle:
    """Stands for a value on the workers. Pass it as a keyword, and fn receives that value.

    The workers let go of the value when the handle is dropped or closed, and no call needs it.
    """

    def __init__(
        self, store: Store, parts: list[Part], classes: list[type], is_per_worker: bool
    ) -> None:
        self.store, self.is_per_worker = store, is_per_worker
        self.parts = parts  # its own, then those that it needs
        self.classes = classes

    def close(self) -> None:
        self.parts = []

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        raise TypeError(
            "a handle belongs to a running fleet and cannot be saved. Save the state_dict, or "
            "pass the handle to each call rather than keeping it in the model."
        )
