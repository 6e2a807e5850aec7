"""What the dataset looks like: collections, splits, columns, opcodes and a file's arrays."""
