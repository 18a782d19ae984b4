"""Runs a function that is written for one sample on a group of samples at once.

The answer is that of a loop over the samples, or else a signal is raised. From the outside in:

| File | Job |
|---|---|
| `runner.py` | sorts a ticket's samples into groups, and splits a group that signals |
| `attempt.py`, `stacked.py`, `compare.py` | one group: its inputs, its passes, its results |
| `together.py`, `level.py` | one run of fn under vmap |
| `mode.py` | one operation of that run |
| `operations.py`, `checked_rules.py` | what is known of each of torch's operations |
| `per_sample_operations.py`, `tensors.py`, `draws.py` | what vmap cannot do by itself |
"""

from .runner import Vectorizer
from .signals import CannotVectorize, SamplesDisagree, Signal
from .together import run_together

__all__ = ["CannotVectorize", "SamplesDisagree", "Signal", "Vectorizer", "run_together"]
