"""The user's code and its requirements."""
