"""The public segment ops. Each checks its arguments, then runs a body made of kernel calls."""
