"""Starts, hears and ends a worker's processes."""
