"""`run`: measure saves and loads."""
