"""`Segments`, and how each of its constructors numbers the rows."""
