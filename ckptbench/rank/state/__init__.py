"""A rank's tensors: fill, advance, verify. All device-specific code."""
