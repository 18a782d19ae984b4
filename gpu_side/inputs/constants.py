"""Makes the parts behind `fleet.share` and `fleet.per_worker`."""

from ...protocol.plans import Constant
from . import differences
from .code.capture import Capture
from .handles import Handle
from .parts import Store
from .snapshot import Snapshot
from .specs import SHARED, as_sent, requires_grad, spec_of
from .user_warnings import Once


def make_handle(store: Store, value: object, factory: bool, initializer: bool = False) -> Handle:
    capture = Capture(store, plain=True, files=store.arena is not None)
    what = "the initializer" if initializer else "the factory" if factory else "the shared value"
    tree = capture.function(value, what) if factory else capture.tree(value, what)
    program = capture.program()
    if any(map(requires_grad, capture.tensors.values())):
        raise ValueError(
            f"{what} holds a tensor that requires grad, but a handle is a constant: it would get "
            "no gradient and never be updated. Pass it as a plain keyword, or detach it."
        )
    specs = [spec_of(key, SHARED, tensor) for key, tensor in capture.tensors.items()]
    differences.of_tensors(specs, capture.tensors.values(), Once())
    if capture.generator:
        differences.of_generator(capture.generator[0], what, Once())
    snapshot = Snapshot(store, 0, specs, list(map(as_sent, specs, capture.tensors.values())))
    snapshot.finish()
    bundles = [part.id for part in snapshot.bundles]
    constant = Constant(
        tree,
        program.id if program else None,
        list(capture.handles),
        snapshot.layout.places,
        bundles,
        factory,
        initializer,
    )
    inner = [part for handle in capture.handles.values() for part in handle.parts]
    needs = [*snapshot.bundles, *inner, *filter(None, [program])]
    classes = [] if initializer else capture.classes
    return Handle(store, [store.unique(constant), *needs], classes, is_per_worker=factory)
