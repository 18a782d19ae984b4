"""Loads a call's code and shared values in a worker, and keeps them as they were submitted."""
