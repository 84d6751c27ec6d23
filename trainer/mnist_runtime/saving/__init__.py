"""A script's state: finding it, writing it to files, and putting it back."""
