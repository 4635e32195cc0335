"""Bytes to and from storage. Knows no tensors."""
