"""Every crash point of a save: capture the folder's states in one run, and restart from each."""
