"""Plan the stale shards, map a function over them, and commit the results."""
