"""Releases of formats 1 and 2 stored a graph with an uncalled computation as one computation."""

from tile_assets._src.schema.graph import FileMetadata


def may_lack_its_call_tree(file: FileMetadata) -> bool:
    """Whether such a release found the graph unconventional. A build then reads it again."""
    return file.unconventional and file.uncalled is None
