"""`restore`: load and verify a kept checkpoint."""
