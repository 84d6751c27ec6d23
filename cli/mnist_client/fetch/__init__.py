"""A run's files, streamed from a short-lived pod, so the client needs no S3 library or keys."""
