"""Whether a checkpoint is whole. Nothing here imports torch, runs a pickle's code or writes."""
