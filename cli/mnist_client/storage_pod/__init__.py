"""A short-lived pod at a run's storage, so that the client needs no volume, S3 library or keys."""
