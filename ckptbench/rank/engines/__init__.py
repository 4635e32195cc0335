"""Tensors to and from files, through a store."""
