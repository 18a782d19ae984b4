"""Records one run of a function on tensors as a tape, and replays the tape in native code.

    fn ── Recorder ──► table of scalar instructions ── passes ──► Tape ── Replayer ──► arrays
                       and calls of torch

Small operations become scalar instructions. Wide ones, random ones and those with no rule stay
calls of torch. A run that a tape could get wrong is refused, and a replay stops wherever the
sample would have gone another way. Both give an `Obstacle`.
"""

from .native.kernels import load_kernels
from .obstacles import Obstacle
from .recording.recorder import Recorder
from .replayer import Replayer
from .tape import Tape

__all__ = ["Obstacle", "Recorder", "Replayer", "Tape", "load_kernels"]
