"""Which tensors go in which files, on which ranks."""
