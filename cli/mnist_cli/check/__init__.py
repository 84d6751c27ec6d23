"""`check`: its flags, and a verdict as text."""
