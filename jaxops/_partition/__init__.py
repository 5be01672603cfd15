"""Splits a graph's nodes over devices, on top of the segment ops and JAX's collectives."""
