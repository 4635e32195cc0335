"""Single requests to storage: one module for each client."""
