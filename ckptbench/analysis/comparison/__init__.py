"""How cases differ, and whether one is ahead of another by more than noise."""
