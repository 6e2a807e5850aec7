import json

import numpy as np
import polars as pl
import pyarrow.parquet as pq
import pytest

import tile_assets as ta
from tests.building import build
from tests.invoking import invoke
from tests.npz_files import layout_arrays, layout_path, save, tile_arrays, tile_path

TABLE = (
    "file_id,config_id,prediction\nnet_a,0,2.5\nnet_a,1,1.5\nnet_a,2,10\nnét_b,0,-1\nnét_b,1,0.25\n"
)
SUBMISSION = "ID,TopConfigs\ntile:xla:net_a,1;0;2\ntile:xla:nét_b,0;1\n"
EXPECTED = {
    "graphs": 2,
    "top_1_slowdown": 0.25,
    "top_5_slowdown": 0,
    "top_10_slowdown": 0,
    "kaggle_score": 1,
}


@pytest.fixture(scope="module")
def score(tmp_path_factory):
    folder = tmp_path_factory.mktemp("score")
    for name, runtimes in (("net_a", [100, 150, 300]), ("nét_b", [10, 20])):
        times = {
            "config_runtime": np.array(runtimes),
            "config_runtime_normalizers": np.full(len(runtimes), 100),
        }
        save(tile_path(folder, name, "valid"), tile_arrays(configs=len(runtimes), **times))
        save(tile_path(folder, name, "test"), tile_arrays(labelled=False))
    save(
        layout_path(folder, "big", "valid"),
        layout_arrays(configs=4, config_runtime=np.arange(1, 5)),
    )
    build(folder, folder / "out")

    def scored(content, *flags, code=0):
        path = folder / "predictions"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return invoke("score", path, "--out", folder / "out", *flags, code=code)

    return scored


FORMS = {
    "clean": lambda text: text,
    "bom and crlf": lambda text: "\ufeff" + text.replace("\n", "\r\n"),
    "utf-16 and tabs": lambda text: text.replace(",", "\t").encode("utf-16"),
    "utf-16 with no mark": lambda text: text.encode("utf-16-le"),
    "utf-16, big end first": lambda text: ("\ufeff" + text).encode("utf-16-be"),
    "that with no mark": lambda text: text.encode("utf-16-be"),
    "cp1252": lambda text: text.encode("cp1252"),
    "semicolons and decimal commas": lambda text: (
        "sep=;\n" + text.replace(",", ";").replace(".", ",")
    ),
    "capitals": str.upper,
    "blank rows and a title": lambda text: "My ranking\n\n" + text.replace("\n", "\n,,\n\n"),
    "npz ids": lambda text: text.replace("_a,", "_a.npz,").replace("_b,", "_b.NPZ,"),
    "quotes and spaces": lambda text: "".join(
        '"' + '", "'.join(line.split(",")) + '",\n' for line in text.splitlines()
    ),
    "a pandas index": lambda text: "".join(
        f"{at - 1 if at else ''},{line}\n" for at, line in enumerate(text.splitlines())
    ),
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("text", [TABLE, SUBMISSION], ids=["table", "submission"])
def test_every_way_of_saving_gives_the_same_score(score, text, form):
    found = json.loads(score(FORMS[form](text), "--json"))["collections"]["tile_xla"]
    assert found["overall"] == EXPECTED
    assert {name: row["top_1_slowdown"] for name, row in found["by_program"].items()} == {
        "net": 0.5,
        "nét": 0,
    }
    assert [row["file_id"] for row in found["worst_graphs"]] == ["net_a", "nét_b"]


@pytest.mark.parametrize(
    "values",
    ["1,234,567|999|2,000,000", "1,234.5|999|2,000", "1.234,5|999|2.000", "1,234|0,5|2,345"],
)
def test_the_column_as_a_whole_says_what_a_comma_means(score, values):
    rows = [f"net_a;{config};{text}" for config, text in enumerate(values.split("|"))]
    text = "\n".join(["file_id;config_id;prediction", *rows, "nét_b;0;1", "nét_b;1;2"])
    assert json.loads(score(text, "--json"))["collections"]["tile_xla"]["overall"] == EXPECTED


def test_the_official_trainers_zeros_are_padding(score):
    padded = SUBMISSION.replace(";2\n", ";2;0;0\n").replace("0;1\n", "0;1;0;0;0\n")
    assert score(padded) == score(SUBMISSION)
    assert score(SUBMISSION.replace("1;0;2", "1;2;0;0;0")) == score(
        SUBMISSION.replace("0;2", "2;0")
    )


def test_ids_that_differ_by_their_spaces_are_told_apart(source, out, tmp_path):
    names = ["a", " a", "a ", " b"]
    for name in names:
        times = {"config_runtime": np.array([1, 2]), "config_runtime_normalizers": np.ones(2, int)}
        save(tile_path(source, name, "valid"), tile_arrays(configs=2, **times))
    build(source, out)
    rows = [(name, config, config * (-1) ** (name == " a")) for name in names for config in (0, 1)]
    pl.DataFrame(rows, ["file_id", "config_id", "prediction"], orient="row").write_csv(
        tmp_path / "t"
    )
    lines = [f"tile:xla:{name},{'1;0' if name == ' a' else '0;1'}" for name in names]
    (tmp_path / "s").write_text("\n".join(["ID,TopConfigs", *lines]))
    for path in (tmp_path / "t", tmp_path / "s"):
        found = ta.score(path, out=out).by_graph.select("file_id", "top_1_slowdown").rows()
        assert dict(found) == {"a": 0, " a": 1, "a ": 0, " b": 0}


def test_a_parquet_files_checksums_are_heeded(score, tmp_path):
    rows, path = pl.read_csv(TABLE.encode()), tmp_path / "p.parquet"
    rows.with_columns(hash=pl.lit(1, pl.Int128)).write_parquet(path)
    assert score(path.read_bytes()) == score(TABLE)
    rows = rows.to_arrow()
    pq.write_table(rows, path, compression="none", write_page_checksum=True, write_statistics=False)
    assert "checksum" in score(
        path.read_bytes().replace(np.float64(2.5).tobytes(), bytes(8)), code=1
    )


def test_parquet_and_the_printed_form(score, tmp_path):
    pl.read_csv(TABLE.encode()).write_parquet(tmp_path / "p.parquet")
    assert score((tmp_path / "p.parquet").read_bytes()).splitlines()[2].split() == [
        "overall",
        "2",
        "25.0%",
        "0.0%",
        "0.0%",
        "1.000",
    ]


def test_a_submission_covers_several_collections_and_may_list_few_tile_configs(score):
    found = json.loads(
        score(SUBMISSION.replace("1;0;2", "2") + "layout:xla:random:big,0;2;1;3\n", "--json")
    )["collections"]
    assert found["layout_xla_random"]["overall"]["kendall_tau"] == pytest.approx(4 / 6)
    assert (
        found["tile_xla"]["overall"]["kaggle_score"],
        found["tile_xla"]["partly_ranked_graphs"],
    ) == (0, 1)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (SUBMISSION.rsplit("tile", 1)[0], "1 graph missing: nét_b"),
        (TABLE + "other,0,1\n", "not in valid (is that the right split?): other"),
        (TABLE + "net_a,3,1\n", "1 unknown config id: net_a config 3"),
        (TABLE + "net_a.npz,1,1\n", "1 repeated config id: net_a config 1"),
        (SUBMISSION + "tile:xla:net_a,1\n", "several lines for net_a"),
        (TABLE.replace("10", "NaN"), "NaN or no prediction for net_a config 2"),
        (TABLE.replace("10", ""), "line 4: the prediction of net_a is ''"),
        (TABLE.replace("a,2", "a,1.5"), "not a whole number for net_a config 1.5"),
        (TABLE.replace("2.5", "2,5"), "line 2 has more cells"),
        ('file_id,config_id,prediction\nnet_a,0,"1,500"\n', "decimals or thousands"),
        ("file_id;config_id;prediction\nnet_a;0;1,234\nnet_a;1;3\n", "1,234 could mark decimals"),
        ('file_id,config_id,prediction\nnet_a,0,"1,234"\nnet_a,1,3\n', "1,234 could mark decimals"),
        ("file_id;config_id;prediction\nnet_a;0;1,234\nnet_a;1;2.345\n", "1,234 could mark"),
        (SUBMISSION.replace("1;0;2", "1;0;0;0"), "1 repeated config id: net_a config 0"),
        (SUBMISSION.replace("1;0;2", "1;0;0;2"), "1 repeated config id: net_a config 0"),
        ("ID,TopConfigs\nnet_a,0\n", "names no collection"),
        ("ID,TopConfigs\ntile:xla:net_a,\n", "joined by semicolons"),
        ("ID,TopConfigs\nlayout:xla:random:big,0;1\n", "ranked only in part: big"),
        ("ID,TopConfigs\n", "no rows"),
        ("a,b\n1,2\n", "lacks the columns"),
        (b"PAR1 cut short", "cannot be read as Parquet"),
    ],
)
def test_faults_are_named(score, text, message):
    assert message in score(text, code=1)


def test_a_split_with_placeholder_runtimes_cannot_be_scored(score):
    assert "tile_xla test has no labels" in score(SUBMISSION, "--split", "test", code=1)
