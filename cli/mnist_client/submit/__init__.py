"""New runs: manifests from a file, a run and options, with the user's code and data beside them."""
