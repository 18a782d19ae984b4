"""Holds vmap's rule for each of torch's operations against the plain loop."""
