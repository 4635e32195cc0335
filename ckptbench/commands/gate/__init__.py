"""Pass or fail new results, against a history, a pinned reference and budgets."""
