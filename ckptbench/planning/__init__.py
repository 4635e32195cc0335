"""Turn a user's options into cases. It loads no torch and touches no storage."""
