import numpy as np
import polars as pl
from scipy import stats

from tests.building import build
from tests.needs import real_files
from tests.npz_files import layout_arrays, layout_path, save, tile_arrays, tile_path, tile_source
from tile_assets import scan
from tile_assets._src.kinds import duplicates, tile
from tile_assets._src.tables.sampling import draw


def chosen(out, collection="tile_xla", name="x"):
    return scan("training", "train", collection, out).filter(file_id=name).collect()


def test_every_subset_is_equally_likely():
    draws = [tuple(draw(np.arange(6), np.zeros(6, bool), 3, seed, "a")) for seed in range(4000)]
    counts = np.unique(draws, axis=0, return_counts=True)[1]
    assert len(counts) == 20
    assert stats.chisquare(counts).pvalue > 0.001


def test_the_draw_depends_on_seed_and_id_but_not_on_neighbours_or_workers(
    source, tmp_path, small_shards
):
    for name in ("x", "y"):
        save(tile_path(source, name), tile_arrays(configs=200))
    build(source, tmp_path / "alone", max_configs=20, workers=1)
    build(tile_source(source, 5), tmp_path / "crowd", max_configs=20, workers=4)
    first = chosen(tmp_path / "alone")
    assert first.equals(chosen(tmp_path / "crowd"))
    assert not first["config_id"].equals(chosen(tmp_path / "alone", name="y")["config_id"])
    build(source, tmp_path / "crowd", seed=-1)
    assert not first.equals(chosen(tmp_path / "crowd"))
    build(source, tmp_path / "crowd", max_configs=0)
    assert len(chosen(tmp_path / "crowd")) == 200


def test_dedupe_keeps_the_fastest_of_identical_configs_before_the_draw(source, out):
    runtimes, kinds = np.array([50, 40, 30, 30, 90, 20]), [0, 1, 0, 0, 2, 1]
    features = tile_arrays()["config_feat"][kinds]
    features[:, 0], features[2, 0] = 0.0, -0.0
    save(
        tile_path(source, "x"),
        tile_arrays(
            config_feat=features, config_runtime=runtimes, config_runtime_normalizers=np.full(6, 10)
        ),
    )
    save(
        layout_path(source, "x"),
        layout_arrays(
            node_config_feat=layout_arrays()["node_config_feat"][kinds], config_runtime=runtimes
        ),
    )
    build(source, out, dedupe=True, max_configs=3)
    assert chosen(out)["config_id", "label"].rows() == [(2, 3.0), (4, 9.0), (5, 2.0)]
    assert chosen(out, "layout_xla_random")["config_id", "label"].rows() == [
        (2, 1.5),
        (4, 4.5),
        (5, 1.0),
    ]
    assert chosen(out)["config_count", "distinct_config_count"].row(0) == (6, 3)


def test_the_real_file_of_twenty_identical_configs_dedupes_to_its_fastest(out):
    folder = real_files() / "npz/layout/xla/random"
    build(folder, out, dedupe=True, splits=["train"])
    with np.load(folder / "train/openai_v0_rnn_optimized.npz") as arrays:
        fastest = arrays["config_runtime"].argmin()
    rows = chosen(out, "layout_xla_random", "openai_v0_rnn_optimized")
    assert rows["config_id", "label", "config_count"].rows() == [(fastest, 1.0, 20)]


def test_colliding_hashes_do_not_merge_configs(monkeypatch):
    monkeypatch.setattr(duplicates, "_MULTIPLIERS", np.zeros(12, np.uint64))
    sizes = np.eye(24, dtype=np.float32)[[0, 1, 0, 2]]
    groups = tile.Tile().config_groups([pl.DataFrame(sizes, list(tile.CONFIG_FEATURES))])
    assert groups[0] == groups[2]
    assert sorted(set(groups)) == [0, 1, 2]


def test_layout_features_on_a_worked_example(source, out):
    nodes = np.zeros((6, 140), np.float32)
    nodes[5, 0] = 1
    nodes[4, [13, 21, 22, 28, 134, 135]] = 1, 10, 10, 100, 1, 0  # f32[10,10]{1,0}: 400 bytes.
    nodes[1, [15, 21, 28]] = 1, 50, 50  # bf16[50]{0}: 100 bytes.
    layouts = np.full((4, 2, 18), -1, np.float32)
    layouts[1, 0, :2], layouts[1, 1, :1] = (1, 0), 0  # Their own layouts.
    layouts[2, 0, :2], layouts[2, 1, 6] = (0, 1), 0
    layouts[3, 1, :2], layouts[3, 1, 12] = (0, 0), 0  # The second 0 only looks like its padding.
    ids = np.array([4, 1])
    save(
        layout_path(source, "x"),
        layout_arrays(configs=4, node_feat=nodes, node_config_feat=layouts, node_config_ids=ids),
    )
    build(source, out)
    assert chosen(out, "layout_xla_random")[:, 3:10].rows() == [
        (1, 0, 0, 0, 0, 0, 0),
        (0, 1, 0, 0, 0, 0, 0),
        (0, 0.5, 0.5, 0, 0.5, 400, 0.8),
        (0.5, 0.5, 0, 0.5, 0.5, 100, 0.2),
    ]


def test_a_layout_files_draw_spans_its_row_groups(source, out, monkeypatch):
    monkeypatch.setattr("tile_assets._src.sources.layout_encoder._BATCH_CODES", 3 * 7)
    arrays = layout_arrays(configs=100)
    arrays["node_config_feat"][arrays["node_config_feat"][:, :, 0] < 3] = -1
    save(layout_path(source, "a"), arrays)
    build(source, out, max_configs=20)
    rows = chosen(out, "layout_xla_random", "a")
    is_set = (arrays["node_config_feat"][rows["config_id"], :, :6] != -1).any(axis=2)
    assert (len(rows), rows["output_set_share"].to_list()) == (20, is_set.mean(axis=1).tolist())
