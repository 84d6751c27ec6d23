"""The user's code: which files are sent, their archive and ConfigMap, and the model in them."""
