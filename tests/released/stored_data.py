"""Writes one of everything that a release stores, with the results that it gave.

To pin a release, run `python -m tests.released.stored_data EMPTY_FOLDER` on it, and save the
archive that it writes there beside this file, as `<commit>.tar.xz`.
"""

import json
import os
import shutil
import sys
import tarfile
from inspect import signature
from pathlib import Path

import polars as pl

import tile_assets as ta
from tests.building import run
from tests.npz_files import layout_arrays, layout_path, save, tile_arrays, tile_path, tile_source
from tile_assets import hlo, tfrecord

DOT = """\
HloModule product

ENTRY main {
  a = f32[8,8]{1,0} parameter(0)
  b = f32[8,8]{1,0} parameter(1)
  ROOT dot = f32[8,8]{1,0} dot(a, b), lhs_contracting_dims={1}, rhs_contracting_dims={0}
}
"""
TRAIN_FLAGS = ("--collection", "tile_xla", "--rounds", 3, "--param", "min_data_in_leaf=2")


@ta.feature(per="graph")
def widest(node):
    return node.group_by("file_id").agg(widest=pl.col("shape_dimensions_product").max())


def loaders(out, scalings=None):
    """Each kind of loader, with a named scaling or with the given ones."""
    scales = scalings or dict.fromkeys(("rows", "fold", "graphs", "layouts"), "standard")
    fold = ["train_001", "train_002", "valid_000"]
    # The release that wrote the archive fitted on `files` by itself.
    fit_on = (
        {"fit_on": fold}
        if not scalings and "fit_on" in signature(ta.GraphBatches).parameters
        else {}
    )
    return {
        "rows": ta.Batches.from_table(out=out, batch_size=4, scale=scales["rows"], memory="40kB"),
        "fold": ta.Batches.from_table(
            out=out, batch_size=4, scale=scales["fold"], files=fold, **fit_on
        ),
        "graphs": ta.GraphBatches(out=out, graphs=1, configs=3, scale=scales["graphs"]),
        "layouts": ta.GraphBatches(
            "train", "layout_xla_random", out, graphs=1, configs=3, scale=scales["layouts"]
        ),
        "folder": ta.Batches(
            out / "tile_xla/training/split=train", 4, {"x": ["node_count"], "y": "label"}
        ),
    }


def summary(batch):
    """The labels, which tell the order, and a sum of the scaled features."""
    features = batch["x"] if "x" in batch else batch["node_feat"]
    labels = batch["y"] if "y" in batch else batch["label"]
    return {"labels": labels.tolist(), "features": float(abs(features).sum(dtype="float64"))}


def labels_in(export):
    return [float(record["label"]) for record in tfrecord.read(export, collection="tile_xla")]


def _write(folder):
    source, out = tile_source(folder / "source", 4, 2, 1), folder / "out"
    for index in range(2):
        save(layout_path(source, f"program_{index}"), layout_arrays(index))
    project = ta.Project(source, out, features=[widest], max_configs=5)
    project.build()
    project.tag("first")
    save(tile_path(source, "train_000"), tile_arrays(9, nodes=4))
    project.build()

    run("train", "--out", out, *TRAIN_FLAGS)
    run("export", "--out", out, "--to", folder / "export", "--compression", "gzip")
    model = ta.baseline.train(out=out, rounds=3, params={"min_data_in_leaf": 2}, snapshot="first")
    model.save(folder / "saved_model.txt")
    (folder / "product.hlo").write_text(DOT)
    (module,) = hlo.read(folder / "product.hlo")
    module.save(folder / "imported", "tile_mine", "test")

    results = {
        "first_labels": ta.scan("training", "train", out=out, snapshot="first")
        .collect()["label"]
        .to_list(),
        "kept_predictions": ta.baseline.predict(out=out)["prediction"].to_list(),
        "saved_predictions": model.predict()["prediction"].to_list(),
        "exported_labels": labels_in(folder / "export"),
        "loaders": {},
    }
    for name, loader in loaders(out).items():
        loader.set_epoch(2)
        steps = iter(loader)
        next(steps)
        saved = {"state": loader.state_dict(), "scaling": loader.scaling}
        results["loaders"][name] = saved | {"rest": [summary(batch) for batch in steps]}
    (folder / "results.json").write_text(json.dumps(results))
    shutil.rmtree(out / "_state/dagster", ignore_errors=True)


if __name__ == "__main__":
    os.environ["DAGSTER_DISABLE_TELEMETRY"] = "1"
    top = Path(sys.argv[1])
    _write(top)
    contents = sorted(top.iterdir())
    with tarfile.open(top / "stored.tar.xz", "w:xz") as archive:
        for path in contents:
            archive.add(path, path.name)
