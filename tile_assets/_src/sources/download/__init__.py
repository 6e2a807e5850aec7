"""Fetch the official TpuGraphs archives, and unpack their npz files."""
