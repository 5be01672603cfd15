"""Channel shuffle, temporal shift and segment ops for JAX."""
