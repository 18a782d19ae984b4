"""Speed and memory of lossfleet beside its peers. Run ``python -m benchmarks --help``."""
