"""A synthetic dataset in the format of TpuGraphs. Its runtimes come from a formula, not a TPU."""

import json
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tile_assets._src.errors import TileAssetsError
from tile_assets._src.schema.collections import OFFICIAL, SPLITS, Collection
from tile_assets._src.schema.names import CONFIGURABLE
from tile_assets._src.sources.discovery import SYNTHETIC_MARKER, sample_listing
from tile_assets._src.sources.npz import holds, npz_bytes
from tile_assets._src.sources.synthetic_graphs import kernel, program
from tile_assets._src.storage.local_path import LocalPath
from tile_assets._src.utils.numbers import Arrays

_FILES = {"tile": (60, 12, 12), "layout": (4, 2, 2)}
_PROGRAMS = {"train": 6, "valid": 3}


def _bounds(rng: np.random.Generator, count: int, limits: NDArray[Any]) -> NDArray[np.float32]:
    bounds = np.zeros((count, 8), np.float32)
    sizes = np.floor((limits + 1.0) ** rng.random((count, len(limits))))
    bounds[:, : len(limits)], bounds[:, 6], bounds[:, 7] = sizes, sizes.sum(1), sizes.prod(1)
    return bounds


def tile_file(rng: np.random.Generator, configs: int, labelled: bool) -> Arrays:
    """Make a tile file. The fastest tile volume depends on the graph, and config 0 is near it."""
    graph = kernel(rng)
    convolves = "convolution" in graph.opcodes
    features = np.zeros((configs, 24), np.float32)
    features[:, 8:16] = _bounds(rng, configs, rng.integers(4, 40, 4))
    if convolves:
        features[:, :8] = _bounds(rng, configs, np.array([3, 3, *rng.integers(2, 32, 2)]))
    cost = 1 + 0.25 * np.log(features[:, 15] / (60 if convolves else 900)) ** 2
    cost += 0.1 * np.log1p(features[:, 7])
    default = np.argsort(cost, kind="stable")[configs // 20]
    features[[0, default]], cost[[0, default]] = features[[default, 0]], cost[[default, 0]]

    runtime, normalizers = np.zeros(configs, np.int64), np.ones(configs, np.int64)
    if labelled:
        work = 500 + math.sqrt(sum(map(math.prod, graph.shapes)))
        runtime = (work * cost * rng.normal(1, 0.02, configs)).astype(np.int64)
        machines = (runtime[0] * rng.uniform(0.99, 1.01, 2)).astype(np.int64)
        normalizers = np.sort(rng.choice(machines, configs))
    return graph.arrays() | {
        "config_feat": features,
        "config_runtime": runtime,
        "config_runtime_normalizers": normalizers,
    }


def layout_file(rng: np.random.Generator, configs: int, labelled: bool) -> Arrays:
    """Make a layout file. Changing a tensor's layout costs a copy, in proportion to its size."""
    graph, splits = program(rng)
    ids = np.flatnonzero(np.isin(graph.opcodes, CONFIGURABLE))
    layouts = np.full((configs, len(ids), 3, 6), -1, np.float32)
    orders = rng.permuted(np.tile(np.arange(4), (configs, len(ids), 3, 1)), axis=3)
    is_set = rng.random((configs, len(ids), 3)) < rng.random((configs, 1, 1))
    is_set[0] = False
    layouts[..., :2] = np.where(is_set[..., None], orders[..., :2], -1)
    sizes = np.array([math.prod(graph.shapes[node]) for node in ids], np.float64)
    changed = is_set[..., 0] & (orders[:, :, 0, :2] != (3, 2)).any(axis=2)
    cost = 1 + changed @ sizes / sizes.sum() + 0.1 * is_set[..., 1].mean(axis=1)
    runtime = sizes.sum() * 300 * cost * rng.normal(1, 0.01, configs) * labelled
    return graph.arrays() | {
        "node_config_feat": layouts.reshape(configs, len(ids), 18),
        "node_config_ids": ids,
        "node_splits": np.array([splits]),
        "config_runtime": runtime.astype(np.int64),
    }


def file_name(rng: np.random.Generator, kind: str, split: str, index: int) -> str:
    if split == "test":
        return f"{rng.bytes(16).hex()}.npz"
    if kind == "layout":
        return f"synthetic_{split}{index}.2x2.fp32.npz"
    fingerprint = int(rng.integers(-(2**63), 2**63))
    return f"synthetic_{split}{index % _PROGRAMS[split]}.2x2.fp32_{fingerprint:x}.npz"


def _sample(seed: int) -> Iterator[tuple[str, Arrays]]:
    for number, collection in enumerate(map(Collection, OFFICIAL)):
        for split, files in zip(SPLITS, _FILES[collection.kind], strict=True):
            for index in range(files):
                rng = np.random.default_rng([seed, number, SPLITS.index(split), index])
                name = file_name(rng, collection.kind, split, index)
                if collection.kind == "tile":
                    arrays = tile_file(rng, int(4 * 200 ** rng.random()), split != "test")
                else:
                    arrays = layout_file(rng, int(rng.integers(40, 80)), split != "test")
                yield "/".join((*collection.folders, split, name)), arrays


def write_sample(folder: LocalPath, seed: int) -> list[LocalPath]:
    """Write the sample into a new or empty folder, or over an earlier sample."""
    marker = folder / SYNTHETIC_MARKER
    earlier = _earlier_sample(folder)
    found = [path for path in folder.files() if path.suffix.lower() == ".npz"]
    if foreign := [path for path in found if path not in earlier or not holds(path, earlier[path])]:
        raise TileAssetsError(
            f"{folder} holds npz files that are edited or not from a sample, such as {foreign[0]}, "
            "and synthetic data must not replace or mix with them. Name a new or empty folder."
        )
    for path in found:
        path.unlink()
    files = dict(_sample(seed))
    note = "Synthetic data from `tile-assets sample`. No runtime here was measured on a TPU."
    folder.mkdir(parents=True, exist_ok=True)
    marker.write_text(
        json.dumps({"note": note, "seed": seed, "files": list(files)}, indent=1) + "\n"
    )
    for name, arrays in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(npz_bytes(arrays))
    return [folder / name for name in files]


def _earlier_sample(folder: LocalPath) -> dict[LocalPath, Arrays]:
    """Return the files of the sample that was written here, as they were then."""
    if not sample_listing(folder):
        return {}
    seed = json.loads((folder / SYNTHETIC_MARKER).read_bytes()).get("seed", 0)
    return {folder / name: arrays for name, arrays in _sample(seed)}
