"""`clean`: remove what runs have left on a target."""
