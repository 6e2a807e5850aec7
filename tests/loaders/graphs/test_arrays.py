import numpy as np
import pytest
from numpy.testing import assert_array_equal

from tests.building import build
from tests.loaders.graphs.comparing import LAYOUT, assert_matches_files, drawn, npz_files
from tests.needs import SAMPLE, real_files
from tests.npz_files import save, tile_path, worked_example
from tile_assets import GraphBatches, TileAssetsError, score, to_predictions

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("collection", "hops"), [("tile_xla", None), (LAYOUT, None), (LAYOUT, 0), (LAYOUT, 1)]
)
@pytest.mark.parametrize("memory", ["1GB", "450kB"], ids=["held", "read"])
def test_an_epoch_has_every_graph_once_with_its_files_values(odd, collection, hops, memory):
    files = npz_files(odd[0], collection)
    batches = GraphBatches(
        "train", collection, odd[1], graphs=4, configs=8, hops=hops, memory=memory
    )
    for _ in range(2):
        for batch in batches:
            assert_matches_files(batch, files, hops)
            for values in batch.values():
                values[...] = values.dtype.type()  # They are the caller's to overwrite.
    assert {name: len(set(ids)) for name, ids in drawn(batches).items()} == {
        name: min(8, len(file["config_runtime"])) for name, file in files.items()
    }


def test_a_few_configs_are_picked_from_a_large_record(odd):
    files = npz_files(odd[0], LAYOUT)
    (batch,) = GraphBatches(
        "train", LAYOUT, odd[1], configs=1, files=["many_choices"], memory="40kB"
    )
    assert len(np.unique(files["many_choices"]["node_config_feat"].reshape(-1, 18), axis=0)) > 256
    assert_matches_files(batch, files)


@pytest.mark.parametrize("root", ["npz", "labelled"])
def test_every_config_of_every_real_file_comes_once_and_right(root, real_out, out):
    source = real_files() / root
    if root == "labelled":
        build(source, real_out := out)
    for folder in sorted({path.parent for path in source.rglob("*.npz")}):
        collection = "_".join(folder.relative_to(source).parts[:-1])
        files = npz_files(source, collection, folder.name)
        for hops in (None, 1, 2) if collection != "tile_xla" else (None,):
            options = {"every_config": True, "configs": 700, "graphs": 2, "hops": hops}
            batches = GraphBatches(folder.name, collection, real_out, **options)
            for batch in batches:
                assert_matches_files(batch, files, hops)
            assert {name: sorted(ids) for name, ids in drawn(batches).items()} == {
                name: list(range(len(file["config_runtime"]))) for name, file in files.items()
            }


def test_calls_are_the_edges_to_another_computations_root(source, out):
    save(tile_path(source, "x"), worked_example())
    build(source, out)
    (batch,) = GraphBatches(out=out)
    calls = np.column_stack([batch["receivers"], batch["senders"]])[batch["is_call"]]
    assert calls.tolist() == [[7, 2], [12, 8]]


def test_collections_of_one_kind_come_together_and_their_outputs_can_be_scored(sample_out):
    names = ["layout_xla_random", "layout_nlp_default"]
    files = {name: npz_files(SAMPLE, name, "valid") for name in names}
    batches = GraphBatches("valid", names, sample_out, graphs=1, configs=30, every_config=True)
    for batch in batches:
        assert_matches_files(batch, files[batch["collection"][0]])
    scores = score(to_predictions((b, b["config_runtime"]) for b in batches), out=sample_out)
    assert sorted(scores.by_collection["collection", "kendall_tau"].rows()) == [
        (name, 1) for name in sorted(names)
    ]


@pytest.mark.parametrize("collection", ["tile_xla", LAYOUT])
def test_users_features_come_along(odd, collection):
    batches = GraphBatches("train", collection, odd[1], configs=5)
    assert (batches.columns["graph_extra"], batches.columns["config_extra"]) == (
        ["nodes"],
        ["half"],
    )
    for batch in batches:
        assert_array_equal(batch["graph_extra"][:, 0], batch["n_node"])
        assert_array_equal(batch["config_extra"][..., 0], batch["config_id"].clip(0) / 2)


@pytest.mark.parametrize("collection", ["tile_xla", LAYOUT])
@pytest.mark.parametrize("size", [{"graphs": 3}, {"max_nodes": 14}, {"max_nodes": 20, "graphs": 2}])
def test_padding_gives_one_shape_and_its_masks_give_the_plain_batch_back(odd, collection, size):
    padded, plain = (
        GraphBatches("train", collection, odd[1], configs=4, pad=pad, **size)
        for pad in (True, False)
    )
    shapes = set()
    for epoch in range(4):
        padded.set_epoch(epoch)
        plain.set_epoch(epoch)
        for ours, theirs in zip(padded, plain, strict=True):
            shapes.add(tuple(values.shape for values in ours.values()))
            for name, values in theirs.items():
                assert_array_equal(ours[name][: len(values)], values)
            for mask, name in (("graph", "n_node"), ("node", "node_id"), ("edge", "senders")):
                assert ours[f"{mask}_mask"].nonzero()[0].tolist() == list(range(len(theirs[name])))
            # Spare edges touch only spare nodes, which belong to a spare graph.
            assert not ours["node_mask"][ours["receivers"][~ours["edge_mask"]]].any()
            owners = np.repeat(ours["graph_mask"], ours["n_node"])
            assert_array_equal(owners, ours["node_mask"])
            assert not ours["config_mask"][~ours["graph_mask"]].any()
    assert len(shapes) == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"hops": 1}, "name a layout collection"),
        ({"collection": ["tile_xla", LAYOUT]}, "mixes tile and layout"),
        ({"collection": "layout_nlp_random"}, "is not built"),
        ({"split": "dev"}, "no split 'dev'"),
        ({"configs": 0}, "configs is 0"),
        ({"graphs": 1.5}, "graphs is 1.5"),
        ({"sampler": "third"}, "Did you mean thirds"),
        ({"sampler": "thirds", "split": "test"}, "no labels in test/hidden"),
        ({"sampler": "neighbours", "split": "test"}, "no labels in test/hidden"),
        ({"sampler": "thirds", "every_config": True}, "Pass only one"),
        ({"files": ["net_1", "nett_2"]}, "Did you mean net_2"),
        ({"files": []}, "one or more file ids"),
        ({"scale": "z"}, "no scale 'z'"),
        ({"memory": "10kB"}, "Raise memory, or make batches smaller"),
        ({"rank": 0, "world_size": 14}, "13 graphs cannot give 14 ranks"),
    ],
)
def test_mistakes_are_refused_at_once(odd, options, message):
    with pytest.raises(TileAssetsError, match=message):
        GraphBatches(out=odd[1], **options)


def test_indexing_as_a_plain_data_loader_does_names_the_way_out(odd):
    with pytest.raises(TileAssetsError, match="BatchLoader"):
        GraphBatches(out=odd[1])[0]


def test_outputs_that_do_not_fit_their_batch_are_refused(odd):
    batch = next(iter(GraphBatches(out=odd[1])))
    with pytest.raises(TileAssetsError, match="one number for each graph and config"):
        to_predictions([(batch, batch["label"].T)])
    with pytest.raises(TileAssetsError, match="pairs of a batch and"):
        to_predictions([batch])
