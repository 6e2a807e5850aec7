"""TFRecords are never replaced by none, mixed with another output's, or read in two versions."""

import pytest

from tests import needs
from tests.building import build, copy_output, files_in, status
from tests.invoking import invoke
from tests.npz_files import layout_arrays, layout_path, save, tile_arrays, tile_path, tile_source
from tile_assets import Project, TileAssetsError, tfrecord


@pytest.fixture(params=["disk", "bucket"])
def folder(request, tmp_path):
    return tmp_path / "to" if request.param == "disk" else f"{request.getfixturevalue('bucket')}/to"


def write(folder, first, count=6, **options):
    records = ({"id": first + index} for index in range(count))
    return tfrecord.write(records, folder, examples_per_file=2, **options)


def ids(records):
    return [int(record["id"]) for record in records]


@pytest.mark.parametrize("replace", [False, True])
def test_an_exhausted_generator_erases_nothing(folder, replace):
    records = ({"id": index} for index in range(3))
    tfrecord.write(records, folder)
    with pytest.raises(TileAssetsError, match="no records to write"):
        tfrecord.write(records, folder, replace=replace)
    assert ids(tfrecord.read(folder)) == [0, 1, 2]


@pytest.mark.parametrize("pattern", ["", "/*.tfrecord"])
@pytest.mark.parametrize("count", [2, 6])
def test_a_reader_stops_at_the_first_shard_of_another_version(folder, pattern, count):
    write(folder, 10)
    records = tfrecord.read(f"{folder}{pattern}")
    seen = [next(records)]
    write(folder, 20, count)
    with pytest.raises(TileAssetsError, match="written again while it was being read"):
        seen.extend(records)
    assert [record["id"].item() for record in seen] == [10, 11]


def test_a_write_that_changes_nothing_disturbs_no_reader(folder):
    write(folder, 10)
    records = tfrecord.read(folder)
    write(folder, 10)
    assert ids(records) == [*range(10, 16)]


@pytest.mark.slow
@pytest.mark.parametrize("shuffle", [0, 2])
def test_a_dataset_gives_one_version_or_stops(folder, shuffle):
    needs.extra("tensorflow")
    import tensorflow as tf

    write(folder, 10, 60)
    records = iter(tfrecord.dataset(folder, shuffle=shuffle).repeat(200))
    seen = [next(records)]
    write(folder, 70, 60)
    if isinstance(folder, str):  # It reads local copies, which stay as they were.
        seen.extend(next(records) for _ in range(600))
    else:
        with pytest.raises(tf.errors.OpError, match=r"written again|feature_desc"):
            seen.extend(records)
    assert set(ids(seen)) <= set(range(10, 70))


@pytest.fixture
def two_outputs(tmp_path):
    """The first has three splits and a layout collection. The second has another train."""
    source = tile_source(tmp_path / "source", 2, 1, 1)
    save(layout_path(source, "a"), layout_arrays())
    build(source, tmp_path / "first")
    save(tile_path(tmp_path / "other", "x"), tile_arrays(7, configs=5))
    build(tmp_path / "other", tmp_path / "second")
    return tmp_path / "first", tmp_path / "second"


@pytest.mark.slow
def test_another_outputs_export_is_replaced_only_on_request_and_wholly(two_outputs, folder):
    first, second = two_outputs
    invoke("export", "--out", first, "--to", folder)
    before = files_in(folder)
    assert "--replace" in invoke("export", "--out", second, "--to", folder, code=1)
    assert files_in(folder) == before

    printed = invoke("export", "--out", second, "--to", folder, "--replace")
    assert "Removed tile_xla/valid" in printed
    assert {record["file_id"] for record in tfrecord.read(folder, collection="tile_xla")} == {"x"}
    with pytest.raises(TileAssetsError, match="has only train"):
        tfrecord.read(folder, collection="tile_xla", split="valid")
    assert "already current" in invoke("export", "--out", second, "--to", folder)

    behind = {each["path"].split("/")[-2]: each["behind"] for each in status(first)["exports"]}
    assert behind == {"tile_xla": ["train/training"], "layout_xla_random": []}
    assert "has been replaced" in repr(status(first))
    invoke("export", "--out", first, "--to", folder, code=1)


@pytest.mark.slow
def test_a_folder_with_only_other_collections_of_another_output_is_refused(two_outputs, tmp_path):
    first, second = two_outputs
    invoke("export", "--out", first, "--to", tmp_path / "to", "--collection", "layout_xla_random")
    assert "layout_xla_random/train" in invoke(
        "export", "--out", second, "--to", tmp_path / "to", code=1
    )


def test_an_output_knows_its_export_after_a_gc_and_a_twin_does_not_take_it(source, out, tmp_path):
    build(tile_source(source, 3, 1), out)
    invoke("export", "--out", out, "--to", tmp_path / "to")
    copy = copy_output(out, tmp_path / "copy")
    build(source, twin := tmp_path / "twin")
    for each in (out, copy, twin):
        build(source, each, max_configs=2)
    for other in (copy, twin):
        invoke("export", "--out", other, "--to", tmp_path / "to", "--split", "train", code=1)
    Project(out=out).gc("0s")
    assert "6 records" in invoke("export", "--out", out, "--to", tmp_path / "to")
