"""Run a drilled job's processes on one host or on several, and keep them from doing harm."""
