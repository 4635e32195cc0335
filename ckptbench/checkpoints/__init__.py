"""Checkpoints on storage: their manifests, and how they are committed, found and removed."""
