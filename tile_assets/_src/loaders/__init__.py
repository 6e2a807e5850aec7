"""Training batches. Sharding, order and state are here, and `rows` and `graphs` share them."""
