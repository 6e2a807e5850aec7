"""Modules within logs, dumps and snapshots, and files that only look like them."""

import gzip
import random

import numpy as np
import pytest

from tests import needs
from tests.building import build, status
from tests.invoking import invoke
from tile_assets import TileAssetsError, hlo, scan
from tile_assets._src.sources.hlo import formats, hlo_text
from tile_assets._src.sources.hlo.module_texts import module_texts

needs.extra("jaxlib")


def generated(seed):
    """A module as XLA prints it: some fused computations, and an entry that calls most of them."""
    draw, blocks, calls = random.Random(seed), [], []
    shape = f"f32[{draw.randint(2, 9)},{draw.randint(2, 9)}]{{1,0}}"
    for number in range(draw.randint(1, 3)):
        opcode, note = (
            draw.choice(["tanh", "negate"]),
            draw.choice(["}", "{", "a.cc:7] HloModule "]),
        )
        blocks.append(
            f"%body.{number} (p{number}: f32[4]) -> f32[4] {{\n  %p{number} = f32[4]{{0}} "
            f"parameter(0)\n  ROOT %r{number} = f32[4]{{0}} {opcode}(%p{number}), "
            f'metadata={{op_name="{note}"}}\n}}\n'
        )
        if draw.random() < 0.8:
            calls.append(
                f"  %f{number} = f32[4]{{0}} fusion(%v), kind=kLoop, calls=%body.{number}\n"
            )
    return (
        f"HloModule net_{seed}, entry_computation_layout={{({shape}, f32[4]{{0}})->{shape}}}\n\n"
        + "\n".join(blocks)
        + f"\nENTRY %main (x: {shape[:-5]}, v: f32[4]) -> {shape[:-5]} {{\n"
        + f"  %x = {shape} parameter(0)\n  %v = f32[4]{{0}} parameter(1)\n{''.join(calls)}"
        + f"  ROOT %y = {shape} exponential(%x)\n}}\n"
    )


def logged(prefix):
    def frame(text):
        lines = [f"{prefix} compiler.cc:77] {line}\n" for line in text.splitlines()]
        lines.insert(4, f"{prefix} other/thread.cc:9] Loaded {{3}} plugins\n")
        lines.insert(7, f"{prefix} main.cc:6] HloModule has 3 computations\n")
        return f"{prefix} main.cc:5] Compiling HloModule net now\n{''.join(lines)}Aborted.\n"

    return frame


FRAMES = {
    "plain": lambda text: text,
    "glog": logged("I0304 09:15:02.000100    4242"),
    "TensorFlow's log": logged("2024-03-04 09:15:02.000100: E    4242"),
    "one log message": lambda text: f"E0000 00:00:17.1  42 run.cc:3] Failed on: {text}\nDone (1)\n",
    "torch_xla": lambda text: (
        f"[Schedule]\n  step (fit.py:10)\n\n## BEGIN_GRAPH\n{text}\n\nGraph Hash: c\n\n## "
        "END_GRAPH\n"
    ),
    "a dump to stdout": lambda text: (
        f"*** Begin a.txt ***\n{text}\n*** End a.txt ***\n"
        "*** Begin b.txt ***\nBufferAssignment:\n value: <4 x @0>: f32[4]{0}\n*** End b.txt ***\n"
    ),
}


@pytest.fixture
def read(tmp_path):
    def modules(content):
        (tmp_path / "file").write_bytes(content if isinstance(content, bytes) else content.encode())
        return [tuple(module) for module in hlo.read(tmp_path / "file")]

    return modules


@pytest.mark.parametrize("seed", range(20))
def test_modules_give_the_same_arrays_in_any_framing(read, seed):
    draw = random.Random(seed)
    texts = [generated(10 * seed + at) for at in range(draw.randint(1, 4))]
    framed = "".join(FRAMES[draw.choice(list(FRAMES))](text) for text in texts[:-1])
    framed += draw.choice([*FRAMES.values(), lambda text: text.replace("ENTRY ", "")])(texts[-1])
    framed = framed.replace("\n", draw.choice(["\n", "\r\n"])).encode()
    expected = [module for text in texts for module in read(text)]
    np.testing.assert_equal(read(gzip.compress(framed) if seed % 2 else framed), expected)
    assert len(expected) == len(texts)


@pytest.mark.parametrize("frame", FRAMES)
def test_a_module_that_is_cut_short_anywhere_is_refused_by_name(read, frame):
    text = generated(5)
    for end in range(text.index("%p0") + 3, len(text) - 2, 11):
        with pytest.raises(TileAssetsError, match=r"HLO text, in the module net_5 from line"):
            read(FRAMES[frame](text[:end]) + generated(6))


HELPER = "f {\n q = f32[4] parameter(0)\n ROOT e = f32[4] exponential(q)\n}"
ENTRY = "ENTRY main {\n p = f32[4] parameter(0)\n ROOT n = f32[4] call(p), to_apply=f\n}\n"
WHOLE = f"HloModule m\n{HELPER}\n{ENTRY}"


@pytest.mark.parametrize(
    "text",
    [
        WHOLE.replace("f {", "f (q: f32[4]\n)\n -> f32[4] {"),
        WHOLE.replace("}\nENTRY", '} ,\n execution_thread="main"\nENTRY'),
        WHOLE.replace("HloModule m", "HloModule\nm"),
        WHOLE.replace(" ROOT n", " /* x[:, 0:2] */ ROOT n"),
        f"// CHECK: HloModule m, is_scheduled=true\n{WHOLE}// CHECK: HloModule m, a=1\n",
        f"/*\n{WHOLE}*/\n{WHOLE}",
        f'{{"text": "HloModule m, a=1\\nENTRY"}}\n{WHOLE}',
    ],
)
def test_other_spellings_and_mentions_of_a_module_change_nothing(read, text):
    np.testing.assert_equal(read(text), read(WHOLE))


@pytest.mark.parametrize(
    "rest", [f"step 1 loss 0.3\n{ENTRY}", f"}}\n{ENTRY}", "ENT", "g {\n x", "..."]
)
def test_a_helper_is_not_taken_for_the_entry_of_a_damaged_module(read, rest):
    with pytest.raises(TileAssetsError, match="in the module m from line 1"):
        read(f"HloModule m\n{HELPER}\n{rest}")


def test_a_cut_module_does_not_stop_the_import_of_the_others(tmp_path, source):
    (tmp_path / "log").write_text(generated(1) + generated(2)[:200] + "\n" + generated(3))
    arguments = "--to", source, "--collection", "tile_mine", "--split", "train"
    said = invoke("import", tmp_path / "log", *arguments, code=1)
    assert "in the module net_2 from line" in said
    assert sorted(path.name[:5] for path in source.rglob("*.npz")) == ["net_1", "net_3"]


def field(number, content):
    return bytes([number << 3 | 2]) + varint(len(content)) + content


def varint(number):
    return bytes([number & 127 | 128]) + varint(number >> 7) if number > 127 else bytes([number])


def test_snapshots_give_their_module(read):
    module, literal = hlo_text.parse(generated(1))[0], field(1, b"\x10\x0b") + field(8, bytes(16))
    unoptimized = field(1, module) + field(2, field(1, literal))
    with_length = varint(len(unoptimized)) + unoptimized + b"\xff" * 99
    snapshot = field(1, field(1, module)) + field(2, literal) + field(3, literal) + field(4, b"cpu")
    for content in (unoptimized, with_length, snapshot):
        np.testing.assert_equal(read(content), read(generated(1)))
        with pytest.raises(TileAssetsError, match="cut short"):
            read(content[:300])


def test_a_file_that_inflates_past_the_limit_is_refused(read, monkeypatch):
    monkeypatch.setattr(formats, "_LIMIT", 10**6)
    for start in (generated(1).encode(), hlo_text.parse(generated(1))[0]):
        with pytest.raises(TileAssetsError, match=r"file holds over 1\.0 MB"):
            read(gzip.compress(start + b" " * 10**7))


def test_other_gzip_files_in_a_dump_are_passed_over(tmp_path, source):
    noise = random.Random(0).randbytes(99_000)
    others = {
        "trace.json.gz": gzip.compress(b'{"name": "HloModule net"}'),
        "profile.pb.gz": gzip.compress(b"\n\x01" + noise),
        "half.tar.gz": gzip.compress(noise)[:50_000],
        "broken.gz": b"\x1f\x8b" + noise,
    }
    (dump := tmp_path / "dump").mkdir()
    for name, content in (others | {"net.txt": generated(1).encode()}).items():
        (dump / name).write_bytes(content)
    arguments = "import", dump, "--to", source, "--collection", "tile_mine", "--split", "train"
    assert "1 new file, and 0 already there.\nSkipped 4 other files" in invoke(*arguments)
    (dump / "cut.txt.gz").write_bytes(gzip.compress(generated(2).encode() + noise)[:50_000])
    assert "cut.txt.gz is a damaged gzip file" in invoke(*arguments, code=1)


@pytest.mark.parametrize(
    "filler",
    ["\n", " ", '\\"', "/*", "a HloModule b\n", "a HloModule b\n/*\n", "1:11:1 ", "(", "a:1", "{}"],
)
def test_a_long_run_of_anything_is_passed_over(filler):
    """A pattern that took quadratic time would need hours for these."""
    text = generated(1)
    assert [each.text for each in module_texts(f"{text}{filler * 200_000}")] == [text.strip()]


def test_a_computation_that_nothing_calls_changes_no_other(tmp_path, source, out):
    reducer = "{0} {{\n a{0} = f32[] parameter(0)\n b{0} = f32[] parameter(1)\n{1}\n}}\n"
    used = reducer.format("used", "ROOT larger = f32[] maximum(aused, bused)")
    spare = reducer.format("spare", "ROOT again = f32[] call(aspare, bspare), to_apply=used")
    entry = (
        "ENTRY main {\n x = f32[4] parameter(0)\n zero = f32[] constant(0)\n"
        " ROOT peak = f32[] reduce(x, zero), dimensions={0}, to_apply=used\n}\n"
    )
    for name, text in (("clean", entry), ("before", spare + entry), ("after", entry + spare)):
        (tmp_path / name).write_text(f"HloModule net\n{used}{text}")
        next(hlo.read(tmp_path / name)).save(source, "tile_mine", "train", file_id=name)
    build(source, out, collections="tile_mine")
    computations, nodes = (
        scan(t, "train", "tile_mine", out).collect() for t in ("computation", "node")
    )
    assert computations.filter(file_id="clean")["call_depth"].to_list() == [1, 0]
    for name in ("before", "after"):
        rows = computations.filter(file_id=name)["call_depth", "is_entry", "node_count"].rows()
        assert rows == [(1, False, 3), (-1, False, 3), (0, True, 3)]
    assert nodes.filter("is_output")["node_opcode"].to_list() == ["reduce"] * 3
    assert "conventional_graphs" not in status(out)["collections"]["tile_mine"]["warnings"]


@pytest.mark.parametrize(("to", "suggested"), [("mine/", "mine_tables"), (".", "./tables")])
def test_an_import_suggests_an_output_of_its_own_that_builds(tmp_path, monkeypatch, to, suggested):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "net.txt").write_text(generated(1))
    said = invoke("import", "net.txt", "--to", to, "--collection", "tile_mine", "--split", "train")
    invoke(*said.partition("Next: tile-assets ")[2].splitlines()[0].split())
    assert len(scan("file", None, "tile_mine", suggested).collect()) == 1
