"""Runs a function that is written for one sample on a group of samples at once.

The answer is that of a loop over the samples, or else a signal is raised.
"""

from .group import run_together
from .signals import CannotVectorize, SamplesDisagree, Signal
from .sorting import Vectorizer

__all__ = ["CannotVectorize", "SamplesDisagree", "Signal", "Vectorizer", "run_together"]
