"""A drill of the user's own training command."""
