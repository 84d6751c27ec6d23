"""The two places where runs train, a cluster and this machine, behind one interface."""
