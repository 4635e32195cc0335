"""A rank that loads files which the user already has."""
