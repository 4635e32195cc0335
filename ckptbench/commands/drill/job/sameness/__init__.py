"""Whether a resumed job is the same run: its first steps, compared with the interrupted run's."""
