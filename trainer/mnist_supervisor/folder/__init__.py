"""The run's folder: opening it, checkpoints and snapshots, work/, the history and the result."""
