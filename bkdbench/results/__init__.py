"""What a run records, and the statistics on it. Nothing here imports torch."""
