"""From a Spark frame to `Batches`, by way of Parquet that the executors write."""

from tile_assets._src.loaders.spark_frames import CachedFrame, to_batches

__all__ = ["CachedFrame", "to_batches"]
