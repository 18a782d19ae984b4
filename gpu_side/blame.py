"""Words a sample's failure as the error that the user gets."""

from ..protocol import work
from ..protocol.errors import SampleError, SampleTimeoutError, WorkerCrashError
from ..protocol.messages import CRASH, GONE, TIMEOUT
from ..protocol.work import LAYER, UNLOADABLE, WORKER_HAS, Call
from .scheduler import Failure


def error_for(
    failure: Failure, call: Call, name: str, retries: int, node: str | None
) -> SampleError:
    index = failure.unit // call.pieces
    where = f" on node {node}" if node else ""
    when = " in backward" if call.order else ""
    sample, text = f"sample {index}", failure.text
    times = f"{retries + 1} times" if retries else "once"
    skip = "" if call.skip or call.kind == LAYER else ', or pass on_error="skip"'
    if node and WORKER_HAS in text:
        text += f" The trainer has {work.versions()}."
    if failure.how == UNLOADABLE:
        return SampleError(
            f"{sample} could not start{where}: {name} cannot be loaded: {text}", index
        )
    if failure.how == TIMEOUT:
        return SampleTimeoutError(
            f"{sample} ran for longer than timeout={call.timeout} seconds{when}{where}. "
            f"Raise the timeout{skip}.",
            index,
        )
    if failure.how == GONE:
        return WorkerCrashError(
            f"the chunk that starts at {sample} was lost again and again{where}: {text}.", index
        )
    if failure.how == CRASH and failure.outside_samples:
        return WorkerCrashError(
            f"a worker died {times}{where} while it loaded {name}, or the inputs or "
            f"results of the chunk that starts at {sample}: {text}.",
            index,
        )
    if failure.how == CRASH:
        return WorkerCrashError(
            f"{sample} killed its worker {times}{when}{where}: {text}. Run it with "
            f"Fleet(workers=0) under a debugger{skip}.",
            index,
        )
    return SampleError(f"{sample} failed{when}{where}: {text}", index)
