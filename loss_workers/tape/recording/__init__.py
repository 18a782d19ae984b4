"""Follows a run of fn, and assembles its tape."""
