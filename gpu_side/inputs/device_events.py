"""Lets any thread wait for a device's copies, and keeps CUDA away from other devices meanwhile.

Destroying a CUDA event selects the thread's own device, and so opens a context on it. On our
threads that is GPU 0, whichever GPU the rank has. So a request, which may end on any thread, holds
only a key to its event. The events stay here, and are touched only with their device selected.
"""

import collections
import functools
import time
from collections.abc import Callable

import torch

# By device index, then by key. An event is dropped once a later call has seen that it is over.
_events: dict[int, dict[object, torch.Event]] = collections.defaultdict(dict)


def record(device: torch.device) -> Callable[[], None]:
    """Returns a function that waits for all that is now queued on the device's current stream."""
    events, key = _events[device.index], object()
    with torch.accelerator.device_index(device.index):
        for earlier in list(events):
            if _is_over(events, earlier):
                events.pop(earlier, None)
        events[key] = torch.accelerator.current_stream(device).record_event()
    return functools.partial(_wait, device.index, key)


def _wait(device_index: int, key: object) -> None:
    """A `torch.Event` ignores ``blocking=True``: its own wait would spin on a worker's core."""
    began = time.monotonic()
    with torch.accelerator.device_index(device_index):
        while not _is_over(_events[device_index], key):
            time.sleep(min(1e-3, (time.monotonic() - began) / 16))


def _is_over(events: dict[object, torch.Event], key: object) -> bool:
    event = events.get(key)
    return event is None or event.query()
