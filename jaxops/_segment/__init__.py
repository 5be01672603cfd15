"""The segment ops: argument checks, then one canonical form, then the kernels."""
