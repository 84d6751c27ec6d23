"""Signs of life, hangs, the cause of a failure, and the time that failures cost."""
