"""The client's way to a cluster, and what it does there."""
