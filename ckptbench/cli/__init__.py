"""What every command has of a terminal: its flags, its help, printing, progress and signals."""
