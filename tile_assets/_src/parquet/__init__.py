"""Finding, reading and writing Parquet files."""
