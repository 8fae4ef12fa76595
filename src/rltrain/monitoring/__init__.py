"""What a run shows and records: the banner, the progress bar, the metrics and the summary."""
