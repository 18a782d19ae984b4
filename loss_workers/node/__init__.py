"""A node: it serves trainers, and deals their samples out to its workers. It runs no torch."""
