"""Copies a run's files from its storage to this machine."""
