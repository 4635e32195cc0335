"""S3 and the stores that are compatible with it."""
