"""`drill`: crash a training loop, restart it, and measure the recovery."""
