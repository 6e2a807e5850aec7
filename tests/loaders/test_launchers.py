"""Every loader, under every launcher, with and without workers."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest

import tile_assets as ta
from tests import needs
from tests.building import build, command
from tests.dagster.serving import eventually, free_port
from tests.loaders.rows.writing import flat, write_ids
from tests.npz_files import tile_source

pytestmark = pytest.mark.slow

ROWS, GRAPHS = 103, 12
GROUPS = ("torch.distributed", "jax.distributed")
READERS = [
    "rows",
    "graphs",
    "dataset",
    *(f"records, {workers} workers" for workers in (0, 2)),
    *(
        f"{name}, {adapter}, {workers} workers"
        for name in ("rows", "graphs")
        for adapter in ("BatchLoader", "BatchDataset", "a wrapper")
        for workers in (0, 2)
    ),
]


def tf_config(job, index, **cluster):
    addresses = {name: ["127.0.0.1:1"] * count for name, count in cluster.items()}
    return {"TF_CONFIG": json.dumps({"cluster": addresses, "task": {"type": job, "index": index}})}


@pytest.fixture(scope="module", params=[*GROUPS, "variables"])
def ranks(request, tmp_path_factory):
    """What each of two real processes saw. All launchers that set variables share one code path."""
    for module in ("torchdata", "jax", "tensorflow"):
        needs.extra(module)
    launcher, folder, port = request.param, tmp_path_factory.mktemp("job"), free_port()
    write_ids(folder / "rows", [[50, 3], [1], [49]])
    ta.tfrecord.write(({"id": np.array([n])} for n in range(ROWS)), folder / "records")
    build(tile_source(folder / "source", GRAPHS), folder / "out")
    build(tile_source(folder / "few", 4), folder / "changing")
    shared = os.environ | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    own = [tf_config("chief", 0, chief=1, worker=1), {"RANK": "1", "WORLD_SIZE": "2"}]
    if launcher in GROUPS:
        own = [{"TEST_GROUP": "1", "JAX_PLATFORMS": "cpu"}] * 2
    processes = [
        subprocess.Popen(
            command(folder, launcher, rank, port, module="tests.loaders.launched"),
            env=shared | own[rank],
            cwd=needs.ROOT,
        )
        for rank in (0, 1)
    ]
    try:
        if launcher in GROUPS:
            eventually(lambda: (folder / "opened").exists() or processes[0].poll() is not None)
            build(tile_source(folder / "few", 20), folder / "changing")
            (folder / "committed").touch()
        assert [process.wait(timeout=300) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()
    return [json.loads((folder / f"{launcher}.{rank}.json").read_text()) for rank in (0, 1)]


@pytest.mark.parametrize("reader", READERS)
def test_each_example_once_equal_steps_a_new_order_and_an_exact_resume(ranks, reader):
    first, second = (rank[reader] for rank in ranks)
    expected = list(range(ROWS))
    if reader.startswith("graphs"):
        expected = [f"train_{number:03}" for number in range(GRAPHS)]
    is_one_by_one = reader.startswith("records")  # `read` has no batches, and never shuffles.
    for ours, theirs in zip(first["passes"], second["passes"], strict=True):
        assert sorted(flat(ours + theirs)) == expected
        assert abs(len(ours) - len(theirs)) == is_one_by_one
    for seen in (first, second):
        assert len(set(map(str, seen["passes"]))) == (1 if is_one_by_one else 3)
        if reader != "dataset":  # It has no state of ours.
            assert seen["resumed"] == seen["passes"][1:]


@pytest.mark.parametrize("ranks", GROUPS, indirect=True)
def test_ranks_agree_on_a_snapshot_although_a_build_commits_between_their_starts(ranks):
    first, second = (rank["snapshots"] for rank in ranks)
    assert first == second
    assert first[-1] == [30, 2], "a later loader takes the later snapshot"
