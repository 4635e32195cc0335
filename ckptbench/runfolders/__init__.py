"""A run's folder on a target: its marker, its life and its removal."""
