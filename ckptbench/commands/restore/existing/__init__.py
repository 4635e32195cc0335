"""`restore` of a checkpoint or a model that ckptbench did not write."""
