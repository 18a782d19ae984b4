"""What a fleet tells its user about its work: counts, summaries, timelines and progress."""
