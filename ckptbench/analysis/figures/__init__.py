"""The figures of one case, computed from its saves, loads and requests."""
