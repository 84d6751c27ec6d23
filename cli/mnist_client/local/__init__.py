"""Runs on this machine, each a `mnist-train` that outlives the Python that started it."""
