"""What the leading process does: admit cases, have ranks measure them, collect the result."""
