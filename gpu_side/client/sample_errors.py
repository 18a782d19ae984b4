"""Words a sample's failure as the error that the user gets."""

from ...protocol import work
from ...protocol.errors import (
    FleetError,
    SampleError,
    SampleTimeoutError,
    WorkerCrashError,
    warning_error,
)
from ...protocol.messages import CRASH, GONE, LOAD_CRASH, NODE_CRASH, TIMEOUT, UNLOADABLE, Refused
from ...protocol.plans import LAYER
from ...protocol.work import WORKER_HAS
from ..inputs.user_warnings import categories
from .assignments import Failure
from .request import Request


def no_room(refused: Refused, request: Request, node: str) -> FleetError:
    return FleetError(
        f"node {node} has no memory for this call of {request.call.name}: {refused.cause}. Send "
        "less in one call, or raise the node's `ulimit -v`."
    )


def error_for(failure: Failure, request: Request, node: str | None) -> SampleError:
    """`node` is a remote one's address."""
    index, name, options = request.sample_of(failure.unit), request.call.name, request.call.options
    index += request.offset or 0
    where = f" on node {node}" if node else ""
    when = " in backward" if request.purpose.order else ""
    sample, text = f"sample {index}", failure.text
    retries = request.exchange.plan.node.retries
    times = f"{retries + 1} times" if retries else "once"
    skips = options.arguments["on_error"] == "skip"
    needs = " and a default" if options.kind == LAYER else ""
    skip = "" if skips else f', or pass on_error="skip"{needs}'
    if node and WORKER_HAS in text:
        text += f" The trainer has {work.versions()}."
    if failure.how == UNLOADABLE:
        return SampleError(
            f"{sample} could not start{where}: {name} cannot be loaded: {text}", index
        )
    if failure.how == TIMEOUT:
        return SampleTimeoutError(
            f"{sample} ran for longer than timeout={options.timeout} seconds{when}{where}. "
            f"Raise the timeout{skip}.",
            index,
        )
    if failure.how == GONE:
        return WorkerCrashError(
            f"the chunk that starts at {sample} was lost again and again{where}: {text}.", index
        )
    if failure.how == NODE_CRASH:
        return WorkerCrashError(
            f"{sample} seems to kill its whole node{when}: three nodes died while they held it, "
            f"the last while it ran alone{where}: {text}. In a container, a sample that runs out "
            "of memory does that, but nodes that were preempted without SIGTERM would look the "
            f"same. Give the nodes more memory{skip}.",
            index,
        )
    if failure.how == LOAD_CRASH:
        return WorkerCrashError(
            f"a worker died {times}{where} while it loaded {name}, or the inputs or "
            f"results of the group that starts at {sample}: {text}.",
            index,
        )
    if failure.how == CRASH:
        return WorkerCrashError(
            f"{sample} killed its worker {times}{when}{where}: {text}. Call this error's "
            f"replay() under a debugger{skip}.",
            index,
        )
    kind = next(map(warning_error, categories(failure.how)), SampleError)
    return kind(f"{sample} failed{when}{where}: {text}", index)
