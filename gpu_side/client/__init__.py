"""Takes requests to nodes, and brings their results back."""
