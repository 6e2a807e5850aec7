"""Read one source file: its metadata, and its graph if it is valid."""

import hashlib
from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import BinaryIO

from tile_assets._src.kinds import read_graph
from tile_assets._src.kinds.kind import Kind, Sink
from tile_assets._src.schema.graph import FileMetadata, Graph
from tile_assets._src.sources.discovery import SourceFile, prefetch_files
from tile_assets._src.sources.npz import BadFileError, NpzFile
from tile_assets._src.tables.config import is_implausible
from tile_assets._src.tables.noise import noise_and_spread

STREAMING_MEMORY = 250 * 10**6
"""The memory that a file with streamed configs needs, however many it has."""


def _discard(tables: Mapping[str, Iterable[object]], _: object) -> None:
    deque(tables["config"], maxlen=0)  # Its batches count the distinct configs.


def read_file(
    file: SourceFile, kind: Kind, split: str, sink: Sink = _discard
) -> tuple[FileMetadata, Graph | None]:
    metadata = FileMetadata(None, file.size)
    try:
        with file.opened() as (content, content_hash, size):
            metadata = FileMetadata(content_hash, size)
            found, graph = read_npz(file.file_id, content, kind, split != "test", sink)
    except BadFileError as error:
        return metadata._replace(error=str(error)), None
    return found._replace(hash=content_hash, size=size), graph


def read_npz(
    file_id: str, content: BinaryIO, kind: Kind, measured: bool, sink: Sink
) -> tuple[FileMetadata, Graph]:
    """Read and validate an npz archive. The metadata lacks its hash and its size."""
    archive = NpzFile(content)
    graph = read_graph(archive, kind, measured=measured)
    pairs = kind.read_configs(file_id, archive, graph, sink)
    runtime = graph.config_runtime
    labelled = bool(len(runtime) and runtime[0])
    noise = spread = None
    if labelled and pairs.size:
        divisors = kind.divisors({name: getattr(graph, name) for name in kind.measurements})
        noise, spread = noise_and_spread(runtime / divisors, pairs)
    return FileMetadata(
        hash=None,
        size=0,
        nodes=len(graph.node_opcode),
        edges=len(graph.edge_index),
        configs=len(runtime),
        distinct_configs=len(runtime) - pairs.shape[1],
        labelled=labelled,
        graph_hash=_graph_hash(graph),
        opcodes=sum(1 << opcode for opcode in set(graph.node_opcode.tolist())),
        implausible=labelled and is_implausible(runtime),
        noise=noise,
        spread=spread,
    ), graph


def hash_files(files: Sequence[SourceFile]) -> dict[str, FileMetadata]:
    """Hash files without parsing them. A file that cannot be opened is left out."""
    found = {}
    for file in prefetch_files(files):
        with suppress(BadFileError), file.opened() as (_, content_hash, size):
            found[file.file_id] = FileMetadata(content_hash, size)
    return found


def _graph_hash(graph: Graph) -> str:
    """Hash the graph alone, so that its configs and its storage make no difference."""
    hasher = hashlib.sha256(len(graph.node_opcode).to_bytes(8))
    for array in (graph.node_feat, graph.node_opcode, graph.edge_index):
        hasher.update(array.tobytes())
    return hasher.hexdigest()[:20]
