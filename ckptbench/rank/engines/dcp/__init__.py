"""PyTorch's distributed checkpoint (DCP), in its real format, on any backend."""
