"""Defaults that the front ends show too, in a module that is quick to import."""

EXAMPLES_PER_FILE = 100_000
