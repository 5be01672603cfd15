"""Takes a public call of a segment op, in any layout, to the op's body."""
