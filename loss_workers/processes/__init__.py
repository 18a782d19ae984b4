"""Forks, watches and replaces a node's workers."""
