"""The changes that we recommend for a user's job: a module of data for each training stack."""
