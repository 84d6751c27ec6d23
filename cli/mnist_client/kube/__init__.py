"""The way to a cluster, through kubectl or from inside a pod, and the objects that are read there."""
