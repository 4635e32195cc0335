"""What a rank does: the loop, the clocks, commit and retention."""
