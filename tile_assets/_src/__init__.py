"""The private implementation. Each folder is one part of the product."""
