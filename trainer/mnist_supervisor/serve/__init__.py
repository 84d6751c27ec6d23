"""What a worker shows of itself: its log, progress, metrics and probes."""
