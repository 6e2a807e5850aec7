"""XLA programs and their measurements, as the arrays of an npz file."""
