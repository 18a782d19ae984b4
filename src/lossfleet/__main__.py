"""``python -m lossfleet``."""

from .loss_workers.cli import main

main(prog_name="lossfleet")
