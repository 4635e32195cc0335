"""A folder or a file for each command, with its options, its logic and its page."""
