"""What trainers, nodes and workers agree on. Importing it does not load torch."""
