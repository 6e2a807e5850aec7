"""The tables as frames, arrays and graphs."""
