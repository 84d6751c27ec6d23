"""What ranks run. Each module makes a `Program`, which is all that the supervisor knows of it."""
