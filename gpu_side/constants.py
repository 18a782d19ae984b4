"""Makes the parts behind `fleet.share` and `fleet.per_worker`."""

from typing import Any

from ..protocol import work
from ..protocol.work import Constant
from .capture import Capture
from .handles import Handle
from .parts import Part, Store
from .ports import SHARED, port_of, requires_grad, widened
from .staging import Snapshot


def make_handle(store: Store, value: Any, factory: bool) -> Handle:
    capture = Capture(store, plain=True)
    what = "the factory" if factory else "the shared value"
    tree = capture.function(value, what) if factory else capture.tree(value, what)
    program = capture.program()
    if any(map(requires_grad, capture.tensors.values())):
        raise ValueError(
            f"{what} holds a tensor that requires grad, but a handle is a constant: it would get "
            "no gradient and never be updated. Pass it as a plain keyword, or detach it."
        )
    ports = [port_of(key, SHARED, tensor) for key, tensor in capture.tensors.items()]
    snapshot = Snapshot(ports, list(map(widened, capture.tensors.values())), 0, store)
    snapshot.finish()
    shared = {key: part.id for key, part in snapshot.shared.items()}
    constant = Constant(
        tree, program.id if program else None, shared, list(capture.handles), factory
    )
    inner = [part for handle in capture.handles.values() for part in handle.parts]
    needs = [*snapshot.shared.values(), *inner, *filter(None, [program])]
    return Handle(store, [Part(store, work.as_list(constant)), *needs], capture.classes)
