import shutil
from itertools import pairwise

import numpy as np
import pytest

from tests.building import build
from tests.loaders.graphs.featured import FEATURES
from tests.npz_files import graph_arrays, layout_arrays, layout_path, save, tile_arrays, tile_path
from tile_assets import feature


@feature(per="graph")
def nodes(node):
    return node.group_by("file_id").len("nodes")


@feature(per="config")
def halves(config):
    return config.select("file_id", "config_id", half=config.get_column("config_id") / 2)


@pytest.fixture(scope="session")
def odd(tmp_path_factory):
    """A source and its tables, with each shape of file that a loader could trip over."""
    source = tmp_path_factory.mktemp("odd")
    no_edges, repeats = np.zeros((0, 2), np.int64), np.arange(12) % 4
    tiles = {f"net_{at}": tile_arrays(at, 3 + at, 20 + 40 * at) for at in range(9)}
    tiles |= {
        "lone_0": tile_arrays(10, edge_index=no_edges),
        "few_0": tile_arrays(11, configs=2),
        "none_0": tile_arrays(12, configs=0),
        "repeats_0": tile_arrays(13, config_feat=tile_arrays(13)["config_feat"][repeats]),
    }
    layouts = {
        "many_choices": layout_arrays(0, 700),
        "few": layout_arrays(1, 3),
        "lone": layout_arrays(2, edge_index=no_edges),
        "fixed": layout_arrays(
            3, node_config_ids=np.zeros(0, np.int64), node_config_feat=np.zeros((9, 0, 18), "f4")
        ),
        "repeats": layout_arrays(
            4, 12, node_config_feat=layout_arrays(4)["node_config_feat"][repeats]
        ),
    }
    for path, files in ((tile_path, tiles), (layout_path, layouts)):
        for name, arrays in files.items():
            save(path(source, name), arrays)
    save(tile_path(source, "other_0", "valid"), tile_arrays(20, 40))
    save(layout_path(source, "other", "valid"), layout_arrays(20))
    save(tile_path(source, "hidden", "test"), tile_arrays(21, labelled=False))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("tile_assets._src.snapshots.sharding.SHARD_FILES", 5)
        build(source, source / "out", features=[nodes, halves], max_configs=3, dedupe=True)
    return source, source / "out"


def program_arrays(seed, sizes, configs):
    """A layout file with computations of these sizes. Each calls the one before it."""
    rng, ends = np.random.default_rng(seed), np.cumsum(sizes)
    edges = [(node, node - 1) for node in range(1, ends[-1]) if node not in ends]
    edges += [(after - 1, end - 1) for end, after in pairwise(ends)]
    arrays = graph_arrays(["dot"] * ends[-1], [*edges, *edges[::3]], ends - 1)
    arrays["node_feat"][:, 21:23] = rng.integers(1, 300, (ends[-1], 2))
    ids = rng.permutation(ends[-1])[: ends[-1] // 4]
    return arrays | {
        "node_config_ids": ids,
        "node_config_feat": rng.integers(-1, 6, (4, 18))[rng.integers(4, size=(configs, len(ids)))],
        "config_runtime": rng.integers(1000, 5000, configs),
        "node_splits": np.array([[0]]),
    }


@pytest.fixture(scope="session")
def featured(odd, tmp_path_factory):
    """The same files and some with several computations, with features of every kind."""
    source = tmp_path_factory.mktemp("featured")
    for kind in ("tile", "layout"):
        shutil.copytree(odd[0] / kind, source / kind)
    for seed, sizes in enumerate([(3, 4, 30, 2, 9), (10, 10, 10), (50,)]):
        arrays = program_arrays(seed, sizes, 40)
        arrays["node_config_feat"] = arrays["node_config_feat"].astype(np.float32)
        save(layout_path(source, f"program_{seed}"), arrays)
    save(source / "layout/nlp/random/train/elsewhere.npz", layout_arrays(30))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("tile_assets._src.snapshots.sharding.SHARD_FILES", 5)
        build(source, source / "out", features=FEATURES, max_configs=5)
    return source, source / "out"
