"""What `steps()` and `epochs()` do: give the batches, and between two of them save, stop or resume."""
