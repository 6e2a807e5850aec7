"""Parquet to NumPy batches: a pure plan says which rows, and a reader fetches them."""
