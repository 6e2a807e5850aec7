"""Real PyTorch, PyTorch Geometric and JAX, in scripts, so that this process stays light."""

import csv
import re
import subprocess
import sys

import numpy as np
import pytest

from tests import needs
from tests.building import build
from tests.npz_files import save, tile_arrays, tile_path
from tile_assets._src.loaders.graphs.graph_batches import GraphBatches
from tile_assets.features import choice_costs, node_costs

pytestmark = pytest.mark.slow

WORKERS = """
import copy, sys, numpy as np, torch, tile_assets as ta
from torch.utils.data import DataLoader, Dataset
from tile_assets.torch import BatchDataset, BatchLoader

WHERE = {"collection": "layout_xla_random", "out": sys.argv[1]}

class Files(Dataset):
    def __len__(self):
        return 2
    def __getitem__(self, at):
        name = ["few", "repeats"][at]
        nodes = len(ta.load_graph(name, "train", **WHERE, hops=0))
        return ta.load_arrays(name, "train", **WHERE, configs=[1])["node_config_feat"] + nodes

def seen(batches):
    names = "file_id", "config_id", "node_config_feat"
    return sorted([batch[name].tolist() for name in names] for batch in batches)

if __name__ == "__main__":
    ta.scan("training", **WHERE).group_by("file_id").len().collect()  # Starts Polars' threads.
    options = {"num_workers": 2, "multiprocessing_context": sys.argv[2], "timeout": 120}
    files = [each.tolist() for each in DataLoader(Files(), batch_size=None, **options)]
    assert files == [Files()[at].tolist() for at in range(2)]
    batches = ta.GraphBatches(**WHERE, graphs=1, configs=4, sampler="thirds", dedupe=True, hops=1)
    alone = copy.copy(batches)
    assert seen(DataLoader(BatchDataset(batches), batch_size=None, **options)) == seen(alone)
    loader = BatchLoader(batches, persistent_workers=True, **options)
    for epoch in range(2):
        assert seen(loader) == seen(alone)
    first = next(iter(loader))
    assert isinstance(first["node_feat"], torch.Tensor)
    loader.load_state_dict(loader.state_dict())
    assert seen([first, *loader]) == seen(alone)
"""

PYG = """
import sys, torch, tile_assets as ta
from torch_geometric.nn import SAGEConv, global_add_pool
from tile_assets.torch import BatchLoader, to_pyg

for collection in ("tile_xla", "layout_xla_random"):
    plain, padded = (ta.GraphBatches("train", collection, sys.argv[1], pad=pad) for pad in (0, 1))
    for batch, other in zip(BatchLoader(plain), padded, strict=True):
        for data in (to_pyg(batch), to_pyg(other)):
            assert data.validate() and data.file_id == list(batch["file_id"])
            assert data.x.equal(batch["node_feat"]) and data.config_id.equal(batch["config_id"])
            assert data.edge_index.equal(torch.stack([batch["senders"], batch["receivers"]]))
            assert data.batch.bincount().equal(batch["n_node"])
            pooled = global_add_pool(SAGEConv(140, 3)(data.x, data.edge_index), data.batch)
            assert pooled.shape == (len(batch["file_id"]), 3)
            if collection != "tile_xla":
                assert data.node_config_index.equal(batch["node_config_ids"])
                assert data.node_config_feat.equal(batch["node_config_feat"])
            assert [each.num_nodes for each in data.to_data_list()] == batch["n_node"].tolist()
"""

JAX = """
import sys, jax, jax.numpy as jnp, numpy as np, tile_assets as ta

traces = []

@jax.jit
def model(batch):
    traces.append(1)
    nodes, graphs = len(batch["node_id"]), len(batch["n_node"])
    degrees = jax.ops.segment_sum(jnp.ones(len(batch["senders"])), batch["receivers"], nodes)
    owners = jnp.repeat(jnp.arange(graphs), batch["n_node"], total_repeat_length=nodes)
    return jax.ops.segment_sum(degrees, owners, graphs)[:, None] + batch["config_id"]

batches = ta.GraphBatches(out=sys.argv[1], max_nodes=30, pad=True, every_config=True)
numbers = lambda batch: {name: values for name, values in batch.items() if values.dtype != object}
found = ta.to_predictions((batch, model(numbers(batch))) for batch in batches)
assert len(batches) > 3 and len(traces) == 1
edges = ta.scan("graph_features", "train", out=sys.argv[1]).collect()
found = found.join(edges, "file_id")
assert len(found) == edges["config_count"].sum()
assert (found["prediction"] == found["edge_count"] + found["config_id"]).all()
"""


def run_script(text, folder, *arguments):
    (folder / "script.py").write_text(text)
    done = subprocess.run(
        [sys.executable, folder / "script.py", *arguments],
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == 0, done.stderr[-3000:]


@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_workers_fill_an_empty_cache_after_their_parent_has_run_polars(
    odd, tmp_path, monkeypatch, start
):
    needs.extra("torch")
    monkeypatch.setenv("TILE_ASSETS_CACHE", str(tmp_path / "cache"))
    run_script(WORKERS, tmp_path, odd[1], start)


def test_pytorch_geometric_takes_a_batch(odd, tmp_path):
    needs.extra("torch_geometric")
    run_script(PYG, tmp_path, odd[1])


def test_jax_compiles_once_for_padded_batches(odd, tmp_path, monkeypatch):
    needs.extra("jax")
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    run_script(JAX, tmp_path, odd[1])


@pytest.mark.parametrize("collection", ["tile_xla", "layout_xla_random"])
def test_the_example_learns_the_sample_and_submits(sample_out, tmp_path, collection):
    needs.extra("torch")
    out = sample_out
    if collection != "tile_xla":
        features = [node_costs, choice_costs]
        build(needs.SAMPLE, out := tmp_path / "out", features=features, collections=[collection])
    flags = ("--collection", collection, "--out", out, "--submission", tmp_path / "s.csv")
    printed = subprocess.check_output(
        [sys.executable, needs.ROOT / "examples/gnn.py", *flags], text=True
    )
    first_score = float(re.findall(r"overall +\d+ +([-\d.]+)", printed)[0])
    # A random ranking has a slowdown of over 100%, and a tau of 0.
    assert first_score < 20 if collection == "tile_xla" else first_score > 0.4
    _, *rows = csv.reader((tmp_path / "s.csv").read_text().splitlines())
    tests = needs.SAMPLE.joinpath(*collection.split("_"), "test").iterdir()
    assert sorted(name.rpartition(":")[2] for name, _ in rows) == sorted(
        path.stem for path in tests
    )


def test_jax_gets_every_array_that_it_can_hold_and_ranks_that_tell_close_labels_apart(source, out):
    needs.extra("jax")
    import jax

    from tile_assets.jax import to_jax

    runtimes = 3 * 10**9 + np.array([7, 0, 7, 1, 2])
    measured = {"config_runtime": runtimes, "config_runtime_normalizers": np.full(5, 3 * 10**9)}
    save(tile_path(source, "slow"), tile_arrays(configs=5, **measured))
    save(
        tile_path(source, "unknown", "test"),
        tile_arrays(configs=2, config_runtime=np.zeros(2, int)),
    )
    build(source, out)
    (batch,) = GraphBatches(out=out, configs=6, pad=True)
    arrays = jax.jit(lambda each: each)(to_jax(batch))
    assert batch.keys() - arrays.keys() == {"file_id", "collection", "config_runtime", "label"}
    assert all(np.array_equal(values, batch[name]) for name, values in arrays.items())
    assert arrays["label_rank"].tolist() == [[3, 0, 3, 1, 2, -1], [-1] * 6]

    for part in GraphBatches(out=out, configs=2, every_config=True):
        ids = part["config_id"]
        assert (part["label_rank"] == np.array([3, 0, 3, 1, 2, -1])[ids]).all()
    assert (next(iter(GraphBatches("test", out=out)))["label_rank"] == -1).all()
