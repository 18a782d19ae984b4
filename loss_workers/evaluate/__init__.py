"""What a worker does with a ticket: load the code, run the group, write the results."""
