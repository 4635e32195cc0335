"""`advise`: what each store and way to save is worth to a cluster."""
