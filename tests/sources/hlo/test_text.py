"""HLO text as XLA's versions and back ends write it, and as people paste it."""

import gzip
import sys
import warnings

import numpy as np
import pytest

from tests import needs
from tests.building import build
from tests.invoking import invoke
from tile_assets import TileAssetsError, hlo, scan
from tile_assets._src.schema.names import NODE_FEATURES, OPCODES
from tile_assets._src.sources.hlo import hlo_text
from tile_assets._src.sources.hlo.protos import MESSAGES

needs.extra("jaxlib")

PROGRAM = """\
HloModule net

sum {
  a = f32[] parameter(0)
  b = f32[] parameter(1)
  ROOT c = f32[] add(a, b)
}

ENTRY main {
  x = f32[4,6]{0,1} parameter(0)
  zero = f32[] constant(0)
  cut = f32[2,3] slice(x), slice={[1:3], [0:6:2]}, metadata={op_name="jit(f)/slice"}
  flat = f32[6] reshape(cut)
  ROOT total = f32[] reduce(flat, zero), dimensions={0}, to_apply=sum
}
"""


@pytest.fixture
def read(tmp_path):
    def modules(content):
        (tmp_path / "file").write_bytes(content if isinstance(content, bytes) else content.encode())
        return list(hlo.read(tmp_path / "file"))

    return modules


def features(module, node):
    """Those that differ from an empty node's."""
    row = module.arrays["node_feat"][module.node_names.index(node)].tolist()
    return {n: v for n, v in zip(NODE_FEATURES, row, strict=True) if v != n.endswith("_product")}


def opcodes(module):
    return dict(
        zip(module.node_names, (OPCODES[n] for n in module.arrays["node_opcode"]), strict=True)
    )


def test_a_worked_example(read):
    (module,) = read(PROGRAM)
    names = module.node_names
    assert {(names[u], names[v]) for u, v in module.arrays["edge_index"]} == {
        *(("c", "a"), ("c", "b"), ("cut", "x"), ("flat", "cut")),
        *(("total", "flat"), ("total", "zero"), ("total", "c")),
    }
    lists = {"start": (1, 0, 1, 0), "stride": (1, 2, 3, 2), "limit": (3, 6, 9, 18)}
    slices = {
        f"slice_dims_{name}_{part}": value
        for name, values in lists.items()
        for part, value in zip((0, 1, "sum", "product"), values, strict=True)
        if value or part == "product"
    }
    assert features(module, "cut") == slices | {
        "shape_element_type_is_f32": 1,
        "layout_minor_to_major_0": 1,
        "shape_dimensions_0": 2,
        "shape_dimensions_1": 3,
        "shape_dimensions_sum": 5,
        "shape_dimensions_product": 6,
    }
    assert repr(module) == "<Module net: 8 nodes, 0 configs>"


FORMS = {
    "bom and crlf": lambda text: "\ufeff" + text.replace("\n", "\r\n"),
    "utf-16": lambda text: text.encode("utf-16"),
    "from a forum": lambda text: "\n" + text.replace("  ", "\xa0\xa0"),
    "after a comment": lambda text: "// From the dump.\n" + text,
    "no header": lambda text: text.partition("\n")[2],
    "gzip": lambda text: gzip.compress(text.encode()),
    "a TPU's layouts": lambda text: text.replace("{0,1}", "{0,1:T(8,128)(2,1)S(1)}").replace(
        "reshape(cut)", 'reshape(cut), sharding={replicated}, backend_config={"flag_configs":[]}'
    ),
    "older metadata": lambda text: text.replace(
        'op_name="jit(f)/slice"',
        'op_name="x" preserve_layout=true creation_pass_id=3 source_line=2',
    ),
    "a licence": lambda text: "/* Mine,\n and yours. */\n" + text,
    "an elided constant": lambda text: text.replace("constant(0)", "constant({...})"),
    "a literal on two lines": lambda text: text.replace("constant(0)", "constant(f32[]\n 0)"),
    "an older header": lambda text: text.replace("HloModule net", "HloModule net, gone={a,b}"),
    "an older literal": lambda text: text.replace("constant(0)", "constant(f32[] 0)"),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_way_of_writing_it_gives_the_same_arrays(read, form):
    ((_, expected),), ((_, found),) = read(PROGRAM), read(FORMS[form](PROGRAM))
    np.testing.assert_equal(found, expected)


def test_what_the_dataset_lacks_is_unknown_with_one_warning_each(read):
    text = """ENTRY main {
      p = pred[] parameter(0)
      x = f8e5m2[2,3,4,5,6,7,8] parameter(1)
      y = f8e5m2[<=8,?] parameter(2)
      e = f32[] parameter(3)
      f = f32[] erf(e)
      g = f32[] erf(f)
      old = f32[] tuple-select(p, f, g)
      ROOT new = f32[] frobnicate(old, x, y), strength=11, metadata={op_name="a erf(b)"}
    }"""
    with pytest.warns(UserWarning, match="counts as unknown") as warned:
        (module,) = read(text)
    assert sorted(str(each.message).split(",")[0] for each in warned) == [
        f"TpuGraphs has no {name}"
        for name in ("element type f8e5m2", "opcode erf", "opcode frobnicate")
    ]
    assert [opcodes(module)[name] for name in ("g", "old", "new")] == [
        "unknown",
        "tuple-select",
        "unknown",
    ]
    assert features(module, "new") == {"is_root": 1, "shape_element_type_is_f32": 1}
    wide = features(module, "x")
    assert wide["shape_element_type_is_invalid_type"] == 1
    assert [wide[f"shape_dimensions_{part}"] for part in (5, "sum", "product")] == [7, 35, 40320]
    assert features(module, "y")["shape_dimensions_sum"] == 8


@pytest.mark.parametrize("value", ["{2}", '{"a":{"b":{"c":"}"}}}', "[1,2]<=[2]"])
def test_an_attribute_that_the_parser_lacks_is_left_out_with_a_warning(read, value):
    text = PROGRAM.replace("/slice", "/slice[a=1, gone=3]")
    with pytest.warns(UserWarning, match="the attribute gone, so it is left out"):
        ((_, found),) = read(text.replace("reshape(cut)", f"reshape(cut),\n gone={value}"))
    np.testing.assert_equal(found, read(PROGRAM)[0].arrays)


@pytest.mark.parametrize(
    "written", ["frob(cut) // Why.", "frob(cut),\n calls=sum", "frob-start(f32[2,3]{1,0:T(8)} cut)"]
)
def test_a_stand_in_keeps_its_operands_and_callee(read, written):
    with pytest.warns(UserWarning, match="no opcode frob"):
        (module,) = read(PROGRAM.replace("reshape(cut)", written))
    names = module.node_names
    fed = {names[v] for u, v in module.arrays["edge_index"] if names[u] == "flat"}
    assert fed == ({"cut", "c"} if "calls" in written else {"cut"})


@pytest.mark.parametrize(
    ("instruction", "rejected", "accepted"),
    [
        (
            'f32[4] custom-call(x), custom_call_target="a"',
            "api_version=API_VERSION_UNSPECIFIED",
            "",
        ),
        ('f32[4] custom-call(x), custom_call_target="a"', "schedule=SCHEDULE_NEW", ""),
        ("(f32[2], s32[2]) topk(x), k=2", "is_stable=true", ""),
        ("f32[4] exponential(x)", "result_accuracy={mode=newest}", ""),
        ("f32[4] negate(x)", "sharding={wild devices=[2]0,1}", ""),
        ("pred[4] compare(x, x)", "direction=NEAR", ", direction=EQ"),
        ("f32[4] fusion(x), calls=body", "kind=kNew", ", kind=kLoop"),
    ],
)
def test_a_rejected_value_is_left_out_with_one_warning(read, instruction, rejected, accepted):
    def program(ending):
        body = "body {\n p = f32[4] parameter(0)\n ROOT q = f32[4] negate(p)\n}\n"
        lines = "\n".join(f"{name} = {instruction}{ending}" for name in ("y", "ROOT z"))
        return f"{body}ENTRY main {{\n x = f32[4] parameter(0)\n{lines}\n}}"

    with warnings.catch_warnings(record=True, action="always") as warned:
        ((_, found),), ((_, expected),) = read(program(f", {rejected}")), read(program(accepted))
    (message,) = (str(each.message) for each in warned if "parser" in str(each.message))
    assert f"the attribute {rejected.partition('=')[0]}," in message
    np.testing.assert_equal(found, expected)


def test_the_parsers_log_is_not_shown(read, capfd):
    hlo_text._worker.cache_clear()  # A new process has this test's standard error.
    assert len(read(PROGRAM.replace('/slice"', '/slice" stack_frame_id=3'))) == 1
    assert capfd.readouterr().err == ""


def test_a_parser_that_takes_too_long_is_stopped(read, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(hlo_text, "_SECONDS", -1)
        hlo_text._worker.cache_clear()
        with pytest.raises(TileAssetsError, match="parser was stopped"):
            read(PROGRAM)
    assert len(read(PROGRAM)) == 1


def test_an_elided_constant_is_not_filled_and_a_target_may_be_any_bytes(read):
    (module,) = read(
        "ENTRY m { c = f32[1000000,1000000] constant({...})\n"
        'ROOT r = f32[] custom-call(c), custom_call_target="\\377" }'
    )
    assert opcodes(module) == {"c": "constant", "r": "custom-call"}


def test_show_finds_the_entry_beside_a_computation_that_nothing_calls(tmp_path):
    (tmp_path / "a").write_text(PROGRAM + "spare {\n ROOT s = f32[] parameter(0)\n}")
    shown = invoke("show", tmp_path / "a")
    assert "3 computations\nOutput: node 8 %total" in shown
    assert "reduce calls computation 0 %sum" in shown
    assert "Uncalled: computation 1 %spare" in shown


def proto(text):
    return hlo_text.parse(text)[0]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (lambda: "module @jit_f {\n  func.func public @main() {}\n}", r"StableHLO.*as_text"),
        (lambda: b"ML\xefR\x0dStableHLO_v1.9\x00", "StableHLO"),
        (lambda: PROGRAM[:-30], "at line 14.*Check that it is complete"),
        (lambda: PROGRAM.partition("ENTRY")[0], "no ENTRY"),
        (lambda: proto(PROGRAM)[:200], "cut short"),
        (lambda: 'name: "a"\nentry_computation_name: "b"', "text or JSON form"),
        (lambda: PROGRAM.replace("reshape(cut)", "frob(cut), body=sum"), 'attribute "body"'),
        (lambda: PROGRAM.replace("reshape(cut)", "frob(cut), dimensions={0}"), "dimensions"),
        (lambda: PROGRAM.replace("f32[6]", "f3e1m1[6]"), "no element type f3e1m1"),
        (lambda: b"\n\x0b\n\t\n\x01x\x12\x04\x1a\x02\x08\x01", "of another kind"),
        (lambda: "a,b\n1,2\n", "not an XLA program"),
        (lambda: "", "is empty"),
        (lambda: f"ENTRY m {{ ROOT a = {'(' * 300_000}f32[] parameter(0) }}", "parser crashed"),
    ],
)
def test_other_files_are_named_and_the_next_one_is_read(read, content, message):
    with pytest.raises(TileAssetsError, match=f"file .*{message}"):
        read(content())
    assert len(read(PROGRAM * 2)) == 2


def test_without_the_extra_text_says_what_to_install_and_a_proto_still_works(read, monkeypatch):
    module = proto(PROGRAM)
    monkeypatch.setitem(sys.modules, "jaxlib", None)
    assert read(module)[0].name == "net"
    with pytest.raises(TileAssetsError, match=r"pip install '\.\[hlo\]'"):
        read(PROGRAM)


def test_a_tuners_runs_keep_their_order_without_the_failed_ones(read):
    def run(size, time, **flags):
        config = {"tile_size_config": {"output_bounds": [size, 128]}}
        made = MESSAGES["ConfigProfile"](
            op_config=config, profile={"compute_time_ns": time}, **flags
        )
        return made.SerializeToString()

    tuned = MESSAGES["ModuleTuningData"](fingerprint=0xABC)
    tuned.module.ParseFromString(proto(PROGRAM))
    tuned.runs.extend([run(2, 50), run(3, 1), run(4, 70, error=True)])
    with pytest.raises(TileAssetsError, match="none of its timed runs is the default"):
        read(tuned.SerializeToString())
    tuned.runs.append(run(8, 90, is_default=True))
    ((name, arrays),) = read(MESSAGES["TuningData"](modules=[tuned]).SerializeToString())
    assert (name, arrays["config_runtime"].tolist()) == ("net_abc", [50, 90])
    assert arrays["config_runtime_normalizers"].tolist() == [90, 90]
    assert arrays["config_feat"][1].tolist() == [0] * 8 + [8, 128, 0, 0, 0, 0, 136, 1024] + [0] * 8


def test_candidates_are_checked_and_saved_under_names_of_their_own(read, source):
    (module,) = read(PROGRAM)
    laid_out = module.with_layouts([{}, {"flat": [[0], [1, 0]], "%x": [[0, 1]]}], [30, 20])
    ids = laid_out.arrays["node_config_ids"]
    assert [module.node_names[node] for node in ids] == ["x", "flat"]
    assert (laid_out.arrays["node_config_feat"][0] == -1).all()
    assert laid_out.arrays["node_config_feat"][1, 1].tolist() == [0, *[-1] * 5, 1, 0, *[-1] * 10]
    tiled = [module.with_tiles([{"output_bounds": np.array([n, 128])}]) for n in (8, 16, 8)]
    assert tiled[0].with_layouts([{}]).arrays["node_config_ids"].tolist() == [ids[1]]
    paths = [each.save(source, "tile_mine", "test") for each in tiled]
    assert paths[0] == paths[2] != paths[1]
    for mistake, message in (
        (lambda: module.with_tiles([[8, 128]]), "Pass a list such as"),
        (lambda: module.with_tiles([{"output_bound": [8]}]), "Did you mean output_bounds"),
        (lambda: module.with_tiles([{}], [0.003]), "0.003.*nanosecond.*multiply seconds"),
        (lambda: module.with_tiles([{}], [1, 2]), "1 config and 2 runtimes"),
        (lambda: module.with_layouts([{"flit": []}]), "Did you mean flat"),
        (lambda: module.with_layouts([{"flat": [1, 0]}]), "a list of up to three lists"),
        (lambda: module.with_layouts([{"flat": [[5, 5]]}]), "each dimension once"),
        (lambda: module.with_layouts([{"flat": [[1, 0]]}]), "flat, whose output has the rank 1"),
        (lambda: module.with_layouts([{"flat": [[], [], [0]]}]), "whose kernel does not exist"),
        (lambda: module.with_tiles([{}], [[]]), "positive number of nanoseconds"),
        (lambda: module.with_tiles([{}], [np.nan]), "positive number of nanoseconds"),
        (lambda: hlo.Module(*module).with_tiles([]), "has only arrays"),
        (lambda: laid_out.save(source, "tile_mine", "test"), "has layout configs"),
        (lambda: module.save(needs.SAMPLE, "tile_xla", "test"), "synthetic sample"),
    ):
        with pytest.raises(TileAssetsError, match=message):
            mistake()


@pytest.mark.parametrize("collection", ["tile_mine", "layout_my_own"])
def test_an_import_changes_nothing_when_run_again_and_overwrites_nothing(
    tmp_path, source, out, collection
):
    def imported(code=0):
        flags = ("--to", source, "--collection", collection, "--split", "train")
        return invoke("import", tmp_path / "dump", *flags, code=code)

    (tmp_path / "dump").mkdir()
    for name, text in {
        "a.txt": PROGRAM,
        "b.txt": PROGRAM.replace("add(", "maximum("),
        "c.ll": "; IR",
    }.items():
        (tmp_path / "dump" / name).write_text(text)
    assert "2 new files, and 0 already there.\nSkipped 1 other file: c.ll." in imported()
    before = {path: path.stat() for path in source.rglob("*") if path.is_file()}
    assert "0 new files, and 2 already" in imported()
    assert {path: path.stat().st_mtime_ns for path in before} == {
        p: s.st_mtime_ns for p, s in before.items()
    }
    build(source, out, collections=collection)
    rows = scan("graph_features", "train", collection, out).collect()
    assert (
        rows["node_count"].to_list(),
        len(scan("config", "train", collection, out).collect()),
    ) == ([8, 8], 0)

    min(before).write_text("mine")
    (tmp_path / "dump/d.txt").write_text(PROGRAM[:-30])
    (tmp_path / "dump/e.pb").write_bytes(proto(PROGRAM)[:200])
    printed = imported(code=1)
    assert "e.pb is a protobuf message that is cut short" in printed
    assert "is there already, with other content" in printed
    assert "d.txt cannot be read" in printed
    assert min(before).read_text() == "mine"


def test_a_name_stays_text_in_a_picture_and_a_path(tmp_path, source):
    module = MESSAGES["HloModuleProto"].FromString(proto(PROGRAM))
    module.name = "../../up"
    module.computations[0].name = module.computations[0].instructions[0].name = '<b>\\N&lt;"\x1b>'
    (tmp_path / "a").write_bytes(module.SerializeToString())
    assert "\x1b" not in invoke("show", tmp_path / "a", "--to", tmp_path / "a.dot")
    assert '%<b>\\\\N&amp;lt;\\"' in (tmp_path / "a.dot").read_text()
    (found,) = hlo.read(tmp_path / "a")
    assert found.save(source, "tile_a", "train").parent == source / "tile/a/train"


@pytest.mark.parametrize("shift", range(3))
def test_a_long_file_may_have_a_wide_character_at_any_place(read, shift):
    comment = "// " + "x" * shift + "模型" * 20_000
    assert len(read(f"{PROGRAM}\n{comment}\n".encode())) == 1
