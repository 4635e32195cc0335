"""Options and workload files to cases and per-rank plans. Pure: no torch, no storage."""
