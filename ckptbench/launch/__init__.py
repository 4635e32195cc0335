"""Start, watch and stop ranks."""
