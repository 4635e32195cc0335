"""`diagnose`: experiments that find what limits saves and loads, and the best settings."""
