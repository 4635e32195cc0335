"""`ckptbench record`: run a user's job under the probe, and turn its events into a result."""
