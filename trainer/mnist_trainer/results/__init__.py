"""Using a run's folder: mnist-train evaluate, predict, report, export and why. See docs/results.md."""

COMMANDS = ("evaluate", "predict", "report", "export")
"""Those for a finished run, which need torch."""
