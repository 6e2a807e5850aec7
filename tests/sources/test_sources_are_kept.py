"""Programs, the arrays added to them, and edited raw files all survive."""

import os
import time

import numpy as np
import pytest

from tests import needs
from tests.building import build, files_in
from tests.invoking import invoke
from tests.npz_files import save, tile_arrays
from tests.released.stored_data import DOT
from tests.sources.download.server import npz, serving, tar
from tile_assets import GraphBatches, TileAssetsError, hlo, scan

BINARY = """\
HloModule f
ENTRY main {
  a = f32[8] parameter(0)
  b = f32[8] parameter(1)
  c = f32[] constant(1)
  d = f32[8] clamp(a, b, b)
  ROOT e = pred[8] compare(d, b), direction=LT
}
"""
TWINS = {
    "contracting dimensions": (
        DOT,
        "{1}, rhs_contracting_dims={0}",
        "{0}, rhs_contracting_dims={1}",
    ),
    "repeated operand": (BINARY, "clamp(a, b, b)", "clamp(a, b, a)"),
    "constant": (BINARY, "constant(1)", "constant(2)"),
    "direction": (BINARY, "LT", "GT"),
}


def module_of(text, tmp_path):
    needs.extra("jaxlib")
    (tmp_path / "program.hlo").write_text(text)
    (module,) = hlo.read(tmp_path / "program.hlo")
    return module


@pytest.mark.parametrize("difference", TWINS)
@pytest.mark.parametrize("was_saved_by_its_arrays", [False, True])
def test_programs_with_equal_arrays_become_two_files(
    source, tmp_path, difference, was_saved_by_its_arrays
):
    text, old, new = TWINS[difference]
    first, second = (module_of(each, tmp_path) for each in (text, text.replace(old, new)))
    assert all(np.array_equal(first.arrays[key], second.arrays[key]) for key in first.arrays)
    if was_saved_by_its_arrays:
        hlo.Module(first.name, dict(first.arrays)).save(source, "tile_mine", "test")

    paths = [each.save(source, "tile_mine", "test") for each in (first, second)]
    assert sorted(source.rglob("*.npz")) == sorted(paths)
    before = files_in(source)
    assert [each.save(source, "tile_mine", "test") for each in (second, first)] == paths[::-1]
    assert [
        hlo.Module(*each).save(source, "tile_mine", "test") for each in (first, second)
    ] == paths
    assert files_in(source) == before


def test_names_and_source_locations_do_not_make_another_program(source, tmp_path):
    annotated = DOT.replace("dims={0}", 'dims={0}, metadata={op_name="x" source_line=3}')
    texts = DOT, annotated, DOT.replace("ROOT dot =", "ROOT dot.7 =")
    assert len({module_of(each, tmp_path).save(source, "tile_a", "test") for each in texts}) == 1


@pytest.mark.slow
def test_added_arrays_are_saved_and_the_file_still_builds(source, out, tmp_path):
    module = module_of(DOT, tmp_path)
    extras = {"energy": np.array([1.5, np.nan]), "chip": np.array("v5e")}
    module.arrays.update(extras)
    tiled = module.with_tiles([{"output_bounds": [8]}, {"output_bounds": [4]}])
    path = tiled.save(source, "tile_mine", "test")
    with np.load(path) as stored:
        for key, array in extras.items():
            np.testing.assert_array_equal(stored[key], array)
    assert tiled.save(source, "tile_mine", "test") == path
    tiled.arrays["energy"] = np.array([2.5, 3.5])
    assert tiled.save(source, "tile_mine", "test") != path
    build(source, out, collections="tile_mine")
    assert len(scan("config", "test", "tile_mine", out).collect()) == 4

    tiled.arrays["notes"] = {"a": 1}
    with pytest.raises(TileAssetsError, match="'notes' of product cannot be saved"):
        tiled.save(source, "tile_mine", "test")


def test_download_moves_each_edited_file_aside_and_says_where(tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    name, official = "npz/tile/xla/train/a.npz", npz(0)
    with serving({"npz_tile_xla_train.tar": tar({name: official})}) as server:
        arguments = ("download", "--base-url", server.url, "--to", tmp_path, "--split", "train")
        invoke(*arguments)
        for number in (1, 2):
            (tmp_path / name).write_bytes(npz(number))
            assert f"{tmp_path / name}.edited-{number}" in invoke(*arguments)
    assert (tmp_path / name).read_bytes() == official
    assert [(tmp_path / f"{name}.edited-{n}").read_bytes() for n in (1, 2)] == [npz(1), npz(2)]


def test_a_new_sample_does_not_replace_an_edited_file_of_the_last(source):
    invoke("sample", source)
    invoke("sample", source, "--seed", 1)
    edited = save(next(source.rglob("*.npz")), tile_arrays()).read_bytes()
    assert "edited or not from a sample" in invoke("sample", source, code=1)
    assert edited in [path.read_bytes() for path in source.rglob("*.npz")]


@pytest.mark.slow
def test_the_cache_removes_only_its_own_old_files(sample_out, tmp_path, monkeypatch):
    monkeypatch.setenv("TILE_ASSETS_CACHE", str(tmp_path))
    old = [tmp_path / name for name in ("my.arrays", ".thesis.draft", f"{'0' * 24}.arrays")]
    for path in old:
        path.touch()
        os.utime(path, (time.time() - 30 * 86_400,) * 2)
    next(iter(GraphBatches(out=sample_out)))
    assert [path.exists() for path in old] == [True, True, False]
