"""Saving programs with your own timings."""

import subprocess
import sys

import numpy as np
import pytest

import tile_assets as ta
from tests import needs
from tests.building import build
from tile_assets import TileAssetsError, hlo
from tile_assets.features import layout_costs

needs.extra("jaxlib")
OWN = "layout_my_own"


@pytest.fixture
def matmul(tmp_path):
    def of_size(rows):
        (tmp_path / "file").write_text(
            f"ENTRY main {{\n w = f32[256,256] parameter(1)\n x = f32[{rows},256] parameter(0)\n"
            f" ROOT y = f32[{rows},256] dot(x, w), lhs_contracting_dims={{1}}, "
            "rhs_contracting_dims={0}\n}"
        )
        return next(hlo.read(tmp_path / "file"))

    return of_size


def test_several_measurements_become_repeated_configs(matmul):
    tiles = [{"output_bounds": [8, 1]}, {"output_bounds": [4, 2]}]
    arrays = matmul(8).with_tiles(tiles, [[300.4, 100, 199.6], 50]).arrays
    assert arrays["config_runtime"].tolist() == [300, 100, 200, 50]
    assert arrays["config_runtime_normalizers"].tolist() == [200] * 4
    assert arrays["config_feat"][:, 8].tolist() == [8, 8, 8, 4]


def test_files_are_grouped_by_the_program_that_they_name(matmul, source, out):
    for program, rows in (("small", 8), ("small", 16), ("größer", 128), ("größer", 512)):
        module = matmul(rows).with_layouts([{}, {"x": [[0, 1]]}], np.array([[10, 11], [20, 24]]))
        path = module.save(source, OWN, "train", file_id=f"matmul_{rows}", program=program)
        assert path == source / f"layout/my/own/train/matmul_{rows}.npz"
    build(source, out, collections=OWN, dedupe=True)
    assert sorted(fold.valid for fold in ta.folds(2, OWN, out)) == [
        ["matmul_128", "matmul_512"],
        ["matmul_16", "matmul_8"],
    ]
    rows = ta.scan("examples", "train", OWN, out).with_columns(prediction=0)
    scores = ta.score(rows, "train", out=out)
    assert scores.by_program["program", "graphs"].rows() == [("größer", 2), ("small", 2)]
    assert scores.by_graph["noise"].to_list() == pytest.approx([0.2] * 4)
    assert len(ta.scan("training", "train", OWN, out).collect()) == 4 * 2


def test_an_id_stays_in_the_source_and_replaces_a_file_only_on_request(matmul, source):
    first, second = (matmul(rows).with_layouts([{}]) for rows in (8, 16))
    path = first.save(source, OWN, "test", file_id="net")
    content = path.read_bytes()
    assert first.save(source, OWN, "test", file_id="net") == path
    with pytest.raises(TileAssetsError, match="overwrite=True"):
        second.save(source, OWN, "test", file_id="net")
    for name in ("../up", "/tmp/a", "a/b", "a\\b", ".hidden", "", "a\n", "a.npz", "x" * 201, 7):
        with pytest.raises(TileAssetsError, match="file_id is"):
            second.save(source, OWN, "test", file_id=name)
    assert ([*source.rglob("*.npz")], path.read_bytes()) == ([path], content)
    second.save(source, OWN, "test", file_id="net", overwrite=True)
    assert np.array_equal(np.load(path)["node_feat"], second.arrays["node_feat"])


def test_the_costs_see_the_layouts_of_parameters(matmul, source, out):
    module = matmul(16)
    x, w = module.parameters
    assert [module.node_names[node] for node in (x, w)] == ["x", "w"]
    layouts = [
        {x: [first], w: [second]} for first in ([1, 0], [0, 1]) for second in ([1, 0], [0, 1])
    ]
    module.with_layouts(layouts).save(source, OWN, "test")
    build(source, out, collections=OWN, features=[layout_costs])
    rows = ta.scan("layout_costs", "test", OWN, out).collect()
    assert rows["cost_first_parameter_changed"].to_list() == [0, 0, 1, 1]
    assert rows["cost_second_parameter_changed"].to_list() == [0, 1, 0, 1]
    # With its 16 rows as the most minor dimension, x is padded to 128 of them.
    assert (rows["cost_first_parameter_bytes"] / (4 * 256)).to_list() == [16, 16, 128, 128]
    assert (rows["cost_copied_bytes"] / (4 * 256)).to_list() == [0, 256, 16, 16 + 256]


def test_parameters_of_one_shape_differ_in_cost_whatever_takes_them(tmp_path, source, out):
    (tmp_path / "sum").write_text(
        "ENTRY main {\n x = f32[8,8] parameter(0)\n w = f32[8,8] parameter(1)\n"
        " ROOT y = f32[8,8] add(x, w)\n}"
    )
    layouts = [{}, {"x": [[0, 1]]}, {"w": [[0, 1]]}]
    next(hlo.read(tmp_path / "sum")).with_layouts(layouts).save(source, OWN, "test")
    build(source, out, collections=OWN, features=[layout_costs])
    assert ta.scan("layout_costs", "test", OWN, out).collect().drop("config_id").n_unique() == 3


@pytest.mark.parametrize(
    "runtimes",
    [{10: 1, 20: 2}, {10, 20}, "12", b"12", np.array([1, 2], "m8[ms]"), [True] * 2, [-5, 1]],
)
def test_runtimes_must_be_a_list_of_positive_numbers(matmul, runtimes):
    with pytest.raises(TileAssetsError, match="Give each config a positive number"):
        matmul(8).with_layouts([{}, {}], runtimes)


def test_a_file_with_more_arrays_is_a_different_file(matmul, source):
    path = matmul(8).save(source, OWN, "train", file_id="a", program="layer")
    with pytest.raises(TileAssetsError, match="with other content"):
        matmul(8).save(source, OWN, "train", file_id="a")
    matmul(8).save(source, OWN, "train", file_id="a", overwrite=True)
    assert "program_utf8" not in np.load(path)


@pytest.mark.slow
def test_the_autotuning_example_runs():
    needs.extra("jax")
    needs.extra("lightgbm")
    flags = ["--size", "32", "--unseen", "48", "--calls", "1"]
    command = [sys.executable, needs.ROOT / "examples/autotune.py", *flags]
    header, *rows = subprocess.check_output(command, text=True).splitlines()
    assert ("Speed-up" in header, len(rows)) == (True, 5)
