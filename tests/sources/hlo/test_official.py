"""Against the dataset's own files, and XLA's own messages."""

import numpy as np
import pytest

from tests import needs
from tests.invoking import invoke
from tile_assets import hlo
from tile_assets._src.sources.hlo.instructions import PRIMITIVE_TYPES
from tile_assets._src.sources.hlo.protos import MESSAGES

GRAPH = ("node_feat", "node_opcode", "edge_index")


def assert_same(arrays, official, keys):
    for key in keys:
        assert arrays[key].dtype == official[key].dtype, key
        assert np.array_equal(arrays[key], official[key]), key


def test_the_layout_module_gives_the_official_file_from_its_proto_and_as_text(tmp_path):
    path = needs.real_files() / "hlo/module_tuning_data_layout.pb"
    with np.load(needs.REAL / "npz/layout/xla/default/valid/unet_3d.4x4.bf16.npz") as file:
        official = dict(file)
    ((_, arrays),) = hlo.read(path)
    assert arrays.keys() == official.keys()
    assert_same(arrays, official, (*GRAPH, "node_config_ids", "node_splits"))
    assert arrays["node_config_feat"].shape == (112, 62, 18)
    assert set(map(bytes, arrays["node_config_feat"])) < set(
        map(bytes, official["node_config_feat"])
    )

    needs.extra("jaxlib")
    from jaxlib import xla_client

    module = MESSAGES["ModuleTuningData"].FromString(path.read_bytes()).module.SerializeToString()
    text = xla_client.hlo.HloModule.from_serialized_hlo_module_proto(module).to_string()
    (tmp_path / "a").write_text(text)
    (tmp_path / "b").write_bytes(module)
    for name in "ab":
        ((_, arrays),) = hlo.read(tmp_path / name)
        assert_same(arrays, official, GRAPH)


def test_the_tuned_kernels_are_those_of_the_real_files():
    modules = dict(hlo.read(needs.real_files() / "hlo/op_tuning_data.pb"))
    files = [path for path in (needs.REAL / "npz/tile").rglob("*.npz") if path.stem in modules]
    assert (len(modules), len(files)) == (15, 10)
    for path in files:
        with np.load(path) as official:
            assert modules[path.stem].keys() == set(official)
            assert_same(modules[path.stem], official, official)


def test_the_forums_example_has_three_roots_and_one_output():
    needs.extra("jaxlib")
    shown = invoke("show", needs.real_files() / "hlo/fusion.665.txt")
    assert "Output: node 12 %fusion.665," in shown
    assert "Roots:  2 %add.23, 8 %tuple.783, 12 %fusion.665" in shown


@pytest.mark.slow
def test_our_fields_are_xlas():
    needs.extra("tensorflow")
    from tensorflow.compiler.xla import xla_data_pb2
    from tensorflow.compiler.xla.service import hlo_pb2

    def compare(ours, theirs):
        for field in ours.fields:
            real = theirs.fields_by_name[field.name]
            assert (field.number, field.is_repeated) == (real.number, real.is_repeated)
            if field.message_type:
                compare(field.message_type, real.message_type)
            elif not (real.enum_type or real.message_type or field.name == "custom_call_target"):
                assert field.type == real.type

    compare(MESSAGES["HloModuleProto"].DESCRIPTOR, hlo_pb2.HloModuleProto.DESCRIPTOR)
    compare(MESSAGES["ExecutionProfile"].DESCRIPTOR, xla_data_pb2.ExecutionProfile.DESCRIPTOR)
    for number, name in list(enumerate(PRIMITIVE_TYPES))[1:]:
        assert xla_data_pb2.PrimitiveType.Name(number).lower() == name
