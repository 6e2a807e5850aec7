"""Synthetic corpora of the real collections' sizes. They say nothing about model accuracy."""

import zipfile
from concurrent.futures import ProcessPoolExecutor
from itertools import repeat
from pathlib import Path

import numpy as np

from tile_assets._src.sources.npz import npz_bytes
from tile_assets._src.sources.synthetic import file_name, tile_file
from tile_assets._src.sources.synthetic_graphs import GraphBuilder

FILES = {"train": 5709, "valid": 676, "test": 844}
_MEDIAN_CONFIGS, _MOST_CONFIGS = 842, 19_991


def _write_kernel(folder: Path, split: str, index: int) -> None:
    rng = np.random.default_rng([list(FILES).index(split), index])
    configs = int(np.clip(rng.lognormal(np.log(_MEDIAN_CONFIGS), 1.3), 2, _MOST_CONFIGS))
    content = npz_bytes(tile_file(rng, configs, split != "test"))
    (folder / file_name(rng, "tile", split, index)).write_bytes(content)


def write_tile(root: Path, scale: float) -> Path:
    with ProcessPoolExecutor() as pool:
        for split, files in FILES.items():
            (folder := root / "tile" / "xla" / split).mkdir(parents=True)
            indices = range(max(round(files * scale), 1))
            list(pool.map(_write_kernel, repeat(folder), repeat(split), indices, chunksize=50))
    return root


def write_layout(path: Path, configs: int, nodes: int = 22_000, configurable: int = 850) -> Path:
    """With 42,500 configs, `node_config_feat` inflates to 2.6 GB, as the largest real one does."""
    rng, graph = np.random.default_rng(0), GraphBuilder()
    graph.parameters((8, 128))
    for node in range(1, nodes):
        graph.add("dot", (8, 128), node - 1, max(node - 9, 0), root=node == nodes - 1)
    arrays = graph.arrays() | {
        "node_config_ids": np.arange(configurable) * (nodes // configurable),
        "node_splits": np.array([[0, nodes]]),
        "config_runtime": rng.integers(4 * 10**10, 7 * 10**10, configs),
    }
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(npz_bytes(arrays))
    # A search keeps most of a config and changes a few nodes.
    choices = np.full((3, 6), -1, np.float32)
    choices[1, :2], choices[2, :2] = (0, 1), (1, 0)
    genes = rng.integers(3, size=(configurable, 3))
    header = {"descr": "<f4", "fortran_order": False, "shape": (configs, configurable, 18)}
    with (
        zipfile.ZipFile(path, "a", zipfile.ZIP_DEFLATED, compresslevel=4) as archive,
        archive.open("node_config_feat.npy", "w", force_zip64=True) as member,
    ):
        np.lib.format.write_array_header_1_0(member, header)
        for _ in range(configs):
            genes[rng.integers(configurable, size=20)] = rng.integers(3, size=(20, 3))
            member.write(choices[genes].tobytes())
    return path
