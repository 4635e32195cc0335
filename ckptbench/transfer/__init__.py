"""Move many files through a backend in parallel, from memory or as streams."""
