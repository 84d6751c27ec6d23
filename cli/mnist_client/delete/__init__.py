"""Deletes runs with their files, and what no run uses."""
