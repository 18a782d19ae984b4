"""Per-sample PyTorch losses, layers and tasks on a fleet of CPU workers."""
