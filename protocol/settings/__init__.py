"""The process-wide settings that a call takes from the trainer to its workers.

Torch's modes (`torch_modes.py`) always follow the trainer. Every other setting is a row of
`table.py`. The trainer calls `current` for each call, and a worker's `Follower` puts it in force.
"""

from .reading import Reader, Settings, current, unpack
from .table import TABLE, Values
from .torch_modes import Modes, modes, set_modes
from .warning_filters import class_name

__all__ = [
    "TABLE",
    "Modes",
    "Reader",
    "Settings",
    "Values",
    "class_name",
    "current",
    "modes",
    "set_modes",
    "unpack",
]
