"""Runs ops and kernel calls on a mesh of devices."""
