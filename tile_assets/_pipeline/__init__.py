"""Plan the stale shards, map a function over them, and publish the results."""
