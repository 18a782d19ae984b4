"""What a recording builds: the table of scalar instructions, and where each element's value is."""
