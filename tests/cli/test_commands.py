import json
import os
import pty
import shutil
import socket
import subprocess
import sys
import termios
from contextlib import suppress

import pytest

from tests.building import build, command, rewritten, run, stamps, stored_copy
from tests.invoking import invoke
from tests.npz_files import layout_path, save, tile_arrays, tile_path, tile_source
from tile_assets import __version__
from tile_assets._src.cli.main import main

pytestmark = pytest.mark.slow


def test_help_and_version_import_nothing_heavy():
    script = "import sys, tile_assets._src.cli.main as m\n"
    script += "m.main(['--help'], standalone_mode=False); print(*sys.modules)"
    printed = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert "Build the tables" in printed
    assert not {"dagster", "polars", "numpy", "pyarrow", "networkx"} & set(printed.split())
    assert __version__ in invoke("--version")
    for name in main.list_commands(None):
        assert all(
            option.help
            for option in main.get_command(None, name).params
            if option.opts[0][0] == "-"
        )


def test_a_build_sums_up_quietly_and_remembers_its_source_and_settings(source, out):
    tile_source(source, 3, 0, 1)
    printed = run("build", "--source", source, "--out", out, "--max-configs", 4, "--seed", 7)
    lines = [" ".join(line.split()) for line in printed.splitlines()]
    assert lines[0] == "Skipped tile_xla valid: the source has no files for it."
    assert any(
        line.startswith("tile_xla/training 16 ") and line.endswith("2 of 2") for line in lines
    )
    assert len(lines) < 25
    assert [line for line in lines if "Warning" in line] == [
        "Warning: tile_xla has 1 file with opcodes that train lacks: test/test_000."
    ]

    save(tile_path(source, "new"), tile_arrays())
    before = stamps(out)
    assert "base tables, 1 of 1 shard: files added (1): new" in invoke(
        "build", "--out", out, "--dry-run"
    )
    assert stamps(out) == before
    printed = run(
        "build", "--split", "train", "--verbose", env=os.environ | {"TILE_ASSETS_OUT": str(out)}
    )
    assert "tile_xla train: files added (1): new" in printed
    assert "--seed 7 --max-configs 4 --no-dedupe --on-bad-file fail" in printed
    assert "tile_xla/training train: the tables it is made from changed" in printed
    assert len(rewritten(out, before)) == 10


def test_a_terminal_gets_a_progress_bar(source, out):
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (24, 100))
    with subprocess.Popen(
        command("build", "--source", tile_source(source), "--out", out),
        stdout=theirs,
        stderr=theirs,
    ):
        os.close(theirs)
        shown = b""
        with suppress(OSError):
            while chunk := os.read(ours, 4096):
                shown += chunk
    os.close(ours)
    assert b"tile_xla:   0%|" in shown


def test_bad_files_in_every_collection_and_split_are_named_in_one_run(source, out):
    tile_source(source, 1, 1)
    tile_path(source, "a\x1b[2J").touch()
    tile_path(source, "b", "valid").write_text("<html>")
    save(layout_path(source, "c"), tile_arrays())
    printed = run("build", "--source", source, "--out", out, code=1)
    for cause in (
        r"train/a\x1b[2J.npz: it is empty",
        "valid/b.npz: it is an HTML",
        "train/c.npz: it is a tile file",
    ):
        assert cause in printed
    assert "Traceback" not in printed
    assert "valid/b.npz: it is an HTML" in invoke("status", "--out", out)
    assert not json.loads(invoke("status", "--out", out, "--json"))["current"]
    assert "Skipped tile_xla valid/b.npz" in run("build", "--out", out, "--on-bad-file", "skip")


def test_a_damaged_table_file_is_explained(source, out):
    build(tile_source(source), out)
    stored_copy(next(out.glob("tile_xla/node/*/*"))).write_bytes(b"PAR1 and no more")
    for arguments in (("peek", "node"), ("show", "train_000"), ("report",)):
        assert "Run `tile-assets build`" in invoke(*arguments, "--out", out, code=1)


def test_pruning_removes_a_vanished_split_only_when_asked(source, out):
    build(tile_source(source, 1, 1), out)
    shutil.rmtree(source / "tile/xla/valid")
    refusal = invoke("build", "--out", out, code=1)
    assert "--prune" in refusal
    assert "also removes any feature or curation" in refusal
    assert "tile_xla valid would be removed" in invoke(
        "build", "--out", out, "--prune", "--dry-run"
    )
    assert "Removed tile_xla valid" in run("build", "--out", out, "--prune")
    assert not any("valid" in name for name in stamps(out))


def test_status_says_what_is_built_and_why_it_is_stale(source, out):
    assert "Nothing is built" in invoke("status", "--source", tile_source(source), "--out", out)
    assert not out.exists()
    build(source, out)
    assert json.loads(invoke("status", "--out", out, "--json"))["current"]
    tile_path(source, "train_002").unlink()
    report = json.loads(invoke("status", "--out", out, "--json"))
    node = report["collections"]["tile_xla"]["tables"]["node"]["train"]
    assert (report["current"], node["rows"], node["stale"]) == (
        False,
        18,
        {"files removed": ["train_002"]},
    )
    assert "18 (stale)" in invoke("status", "--out", out)


def test_peek_prints_the_first_rows_and_calls_the_sample_synthetic(sample_out):
    printed = invoke(
        "peek", "node", "--out", sample_out, "-n", 2, "--columns", "node_id, node_opcode"
    )
    assert printed.splitlines()[2].split() == ["0", "parameter"]
    assert "2 rows of synthetic data" in printed
    assert " bytes>" in invoke(
        "peek", "config", "--out", sample_out, "--collection", "layout_xla_random"
    )
    assert "(synthetic data)" in invoke("status", "--out", sample_out)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("build --source nowhere", "nowhere does not exist"),
        ("build --source source --collection layout_nlp_random", "only for tile_xla"),
        ("build --source source --memory lots", "such as 500MB"),
        ("build --source source --master local", "Add --engine spark"),
        ("build --source source --out source/tile/xla/train/train_000.npz", "is a file"),
        ("peek node", "is not built"),
        ("report", "is not built"),
        ("train", "is not built"),
        ("submit --to x.csv", "nothing to submit"),
        ("show some/path.npz", "There is no file"),
    ],
)
def test_mistakes_are_named_and_write_nothing(source, tmp_path, monkeypatch, arguments, message):
    tile_source(source)
    monkeypatch.chdir(tmp_path)
    assert message in invoke(*arguments.split(), code=1)
    assert os.listdir() == ["source"]


def test_ui_says_when_its_port_is_taken(source, out):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        printed = run(
            "ui",
            "--source",
            tile_source(source),
            "--out",
            out,
            "--port",
            taken.getsockname()[1],
            code=1,
        )
    assert "Choose another with --port" in printed
