"""How a worker words a sample's failure."""

import subprocess
import traceback

from ...protocol.work import WORKER_HAS, versions

_PACKAGE = __name__.partition(".")[0] + "."
_LONGEST = 20_000
_LONGEST_OUTPUT = 2000  # characters, from the end of what a program wrote to one stream
_FAILED_PROGRAMS = (subprocess.CalledProcessError, subprocess.TimeoutExpired)
_NO_GPU = (
    "Workers see no GPU, and fn's tensors are on the CPU. Inside fn, use x.device in place of "
    'a device such as "cuda"; the results go back to the inputs\' device.'
)
_NO_OPERATOR = (
    "That operator is not registered on the worker. Register it at the top of a module that the "
    'worker can import, and make the fleet with initializer="package.module".'
)
_NO_GRAPH = (
    "The trainer's graph does not travel, so on a worker no input depends on another. Call the "
    "model inside fn, and pass it as a keyword."
)


class Misuse(Exception):
    """fn broke a rule of the call. The text says it all, so no traceback goes with it."""


def explain(error: BaseException) -> str:
    if isinstance(error, Misuse):
        return str(error)
    frames = error.__traceback__
    while frames and frames.tb_frame.f_globals.get("__name__", "").startswith(_PACKAGE):
        frames = frames.tb_next
    text = "".join(traceback.format_exception(type(error), error, frames)).rstrip()
    if len(text) > _LONGEST:
        text = f"{text[: _LONGEST // 2]}\n[...]\n{text[-_LONGEST // 2 :]}"
    if "'_OpNamespace'" in text:
        text += f"\n{_NO_OPERATOR}"
    text += _program_output(error)
    if frames is None:
        return text
    summary = traceback.format_exception_only(error)[0].strip()[:500]
    # Whatever the build of torch and the driver, it fails there on its first use of a GPU.
    if "in _lazy_init" in text or "on the same device" in summary:
        summary += f"\n{_NO_GPU}"
    if "to not have been used in the graph" in summary:
        summary += f"\n{_NO_GRAPH}"
    return f"{summary}\n\nOn the worker:\n{text}"


def _program_output(error: BaseException) -> str:
    """The end of what a failed subprocess wrote, which its error holds but does not show."""
    chain = [error]
    while not isinstance(failed := chain[-1], _FAILED_PROGRAMS):
        earlier = failed.__cause__ or failed.__context__
        if earlier is None or earlier in chain:
            return ""
        chain.append(earlier)
    text = ""
    for stream, captured in (("stdout", failed.stdout), ("stderr", failed.stderr)):
        if isinstance(captured, bytes):
            captured = captured[-4 * _LONGEST_OUTPUT :].decode(errors="replace")
        if output := str(captured or "").rstrip():
            cut = "[...]" if len(output) > _LONGEST_OUTPUT else ""
            text += f"\n\nThe program's {stream}:\n{cut}{output[-_LONGEST_OUTPUT:]}"
    return text


def type_name(error: BaseException) -> str | None:
    """As a traceback shows it. None for a broken rule, since fn then raised nothing."""
    kind = type(error)
    module = "" if kind.__module__ in ("builtins", "__main__") else f"{kind.__module__}."
    return None if kind is Misuse else module + kind.__qualname__


def with_versions(error: BaseException) -> str:
    """The error's text with this worker's versions, which may differ from the trainer's."""
    return f"{explain(error)}\n\n{WORKER_HAS} {versions()}."


def describe(value: object) -> str:
    """Such as "a Tensor of shape (3,)"."""
    if value is None:
        return "None"
    name = type(value).__name__
    name = f"{'an' if name[0] in 'aeiouAEIOU' else 'a'} {name}"
    if hasattr(value, "shape"):
        return f"{name} of shape {tuple(value.shape)}"
    return f"{name} of length {len(value)}" if isinstance(value, (list, tuple)) else name
