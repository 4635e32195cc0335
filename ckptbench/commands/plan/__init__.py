"""`plan`: show what `run` would need."""
