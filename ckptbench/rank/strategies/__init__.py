"""When the trainer waits: snapshots and background writes."""
