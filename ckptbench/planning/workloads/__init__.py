"""Which tensors go in which files, on which ranks: one module for each kind of workload."""
