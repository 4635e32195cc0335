"""Saved results in folders and buckets: read them, and record a gate's history."""
