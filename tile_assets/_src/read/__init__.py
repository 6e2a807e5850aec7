"""The tables of a snapshot as frames, arrays and graphs."""
