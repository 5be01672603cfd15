"""What the segment ops and `Segments` are built from: checks of ids, dtypes and kernel calls."""
