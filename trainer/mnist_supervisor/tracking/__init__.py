"""Keeps MLflow informed of a run. See docs/tracking.md."""
