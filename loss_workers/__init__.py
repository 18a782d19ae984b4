"""The CPU side: the command line, nodes, and the workers that evaluate samples."""
