"""Megatron-Core's distributed checkpoints, on a mounted file system."""
