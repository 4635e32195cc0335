"""The result's schema, and all that is computed from results. Pure: no torch."""
