"""What the leading process does: check, run the cases, collect the result, clean up."""
