"""Captures fn, the keywords and all that those reach, with their tensors lifted out."""
