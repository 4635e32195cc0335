"""One file for each format: a pure function to its text."""
