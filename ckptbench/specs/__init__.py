"""What each engine, strategy, kind of store and client can do, as data that loads without torch."""
