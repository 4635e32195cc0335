"""`ckptbench verify`: which of a user's checkpoints are whole."""
