"""What lossfleet uses of the machine that it runs on: cores, memory and processes."""
