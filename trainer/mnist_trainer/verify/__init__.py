"""`mnist-train verify`: does a script end with the same weights after kills as without them?"""
