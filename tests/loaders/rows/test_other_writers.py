"""What other programs write is read right, or refused by name."""

import base64
import json
from datetime import date, datetime
from decimal import Decimal
from itertools import permutations

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pyarrow.parquet.encryption as encryption
import pytest

from tests import needs
from tests.invoking import invoke
from tests.loaders.rows.writing import joined, write
from tile_assets import Batches, TileAssetsError
from tile_assets._src.loaders.rows import catalog


def read(path, name="id", **options):
    return joined(Batches(path, shuffle=False, **options), name).tolist()


def only(path, **options):
    (batch,) = Batches(path, shuffle=False, **options)
    return {name: values.tolist() for name, values in batch.items()}


def delta(folder, *commits):
    (folder / "_delta_log").mkdir(parents=True, exist_ok=True)
    for number, actions in enumerate(commits):
        (folder / f"_delta_log/{number:020}.json").write_text("\n".join(map(json.dumps, actions)))


def test_a_delta_table_gives_its_live_files(tmp_path):
    for name, ids in (("old", [1, 2, 3]), ("new one", [7, 8]), ("uncommitted", [9])):
        write(tmp_path / f"day=1/{name}.parquet", {"id": ids})
    old, new = {"path": "day=1/old.parquet"}, {"path": "day=1/new%20one.parquet"}
    first = [{"protocol": {"minReaderVersion": 1}}, {"add": old}]
    delta(tmp_path, first, [{"remove": old}, {"add": new}])
    for path in (tmp_path, tmp_path / "day=1", tmp_path / "*/*.parquet"):
        assert read(path) == [7, 8]
    assert read([(tmp_path / "day=1/new one.parquet").as_uri(), tmp_path / old["path"]]) == [
        7,
        8,
        1,
        2,
        3,
    ]

    (tmp_path.parent / "link").symlink_to(tmp_path / "day=1")
    assert read(tmp_path.parent / "link") == [7, 8]
    write(tmp_path / "export/a.parquet", {"id": [0]})
    with pytest.raises(TileAssetsError, match="lists none of its files"):
        Batches(tmp_path / "export")

    delta(tmp_path, first, [{"remove": old}, {"add": new | {"deletionVector": {"cardinality": 1}}}])
    with pytest.raises(TileAssetsError, match=r"Delta Lake.*file_uris"):
        Batches(tmp_path)
    (tmp_path / f"_delta_log/{0:020}.json").unlink()  # As after a checkpoint.
    with pytest.raises(TileAssetsError, match=r"Delta Lake.*file_uris"):
        Batches(tmp_path)


@pytest.mark.parametrize(
    ("log", "name"),
    [
        ("metadata/00001-ab.metadata.json", "Iceberg"),
        (".hoodie/hoodie.properties", "Hudi"),
        ("snapshot/snapshot-1", "Paimon"),
        ("_spark_metadata/0", "Spark stream"),
    ],
)
def test_a_folder_that_another_log_governs_is_refused_but_not_its_named_files(tmp_path, log, name):
    file = write(tmp_path / "table/data/a.parquet", {"id": [1]})
    (tmp_path / "table" / log).parent.mkdir()
    (tmp_path / "table" / log).touch()
    for path in (tmp_path, file.parent, file.parent / "*.parquet"):
        with pytest.raises(TileAssetsError, match=name):
            Batches(path)
    assert read([file]) == [1]


@pytest.mark.parametrize("pair", [("007", "7"), ("-0", "0"), ("+7", "7"), ("7.0", "7")])
def test_folder_values_stay_text_unless_a_number_writes_them_back(tmp_path, pair):
    for value in pair:
        write(tmp_path / f"store={value}/year=-20/a.parquet", {"id": [1]})
    assert (set(read(tmp_path, "store")), read(tmp_path, "year")) == (set(pair), [-20, -20])


def test_padded_folder_values_are_numbers_where_numbers_are_asked_for(tmp_path):
    for month in ("01", "10"):
        write(tmp_path / f"month={month}/a.parquet", {"id": [1]})
    (tmp_path / "metadata").mkdir()
    (tmp_path / "metadata/train.metadata.json").touch()
    assert read(tmp_path, "month") == ["01", "10"]
    assert read(tmp_path, "month", dtype={"month": "int64"}) == [1, 10]
    assert read(tmp_path, "x", columns={"x": ["id", "month"]}) == [[1, 1], [1, 10]]


ROUNDED = [
    (2**53 + 1, pa.int64(), pa.float64()),
    (2**63 - 1, pa.int64(), pa.float64()),
    (-(2**24) - 1, pa.int32(), pa.float32()),
    (2**64 - 1, pa.uint64(), pa.int64()),
]


@pytest.mark.parametrize(("value", "own", "other"), ROUNDED)
def test_joining_types_never_changes_a_whole_number(tmp_path, value, own, other):
    def columns(number, kind):
        return {"id": pa.array([number], kind), "ids": pa.array([[number]], pa.list_(kind))}

    write(tmp_path / "files/a.parquet", columns(value, own))
    write(tmp_path / "files/b.parquet", columns(5, other))
    write(tmp_path / "sides.parquet", {"a": pa.array([value], own), "b": pa.array([5], other)})
    for path, options in (
        ("files", {"columns": ["id"]}),
        ("files", {"columns": ["ids"]}),
        ("files", {"columns": ["ids"], "pad": True}),
        ("files", {"columns": ["id"], "group_by": "id", "dtype": "float64"}),
        ("sides.parquet", {"columns": {"id": ["a", "b"]}}),
    ):
        with pytest.raises(TileAssetsError, match=f"holds {value}, which would be rounded"):
            list(Batches(tmp_path / path, **options))
    exact = own.to_pandas_dtype()
    assert only(tmp_path / "files", dtype=exact) == {"id": [value, 5], "ids": [[value], [5]]}
    assert read(tmp_path / "files", "ids", dtype=exact, pad=True) == [[value], [5]]
    assert read(tmp_path / "files", dtype="float64") == [float(value), 5]


def test_large_numbers_that_a_float_holds_are_joined_and_whole_decimals_are_exact(tmp_path):
    write(tmp_path / "a.parquet", {"id": [2**60]})
    write(tmp_path / "b.parquet", {"id": [0.5]})
    assert read(tmp_path) == [2**60, 0.5]
    path = write(tmp_path / "c", {"id": pa.array([Decimal(2**62 + 1)], pa.decimal128(38, 0))})
    assert read(path, dtype="int64") == [2**62 + 1]
    with pytest.raises(TileAssetsError, match="would be rounded"):
        read(path)
    scaled = pa.array([Decimal(2**53 + 1), Decimal(f"{2**53}.5")], pa.decimal128(38, 10))
    assert read(write(tmp_path / "d", {"id": scaled[:1]}), dtype="int64") == [2**53 + 1]
    with pytest.raises(TileAssetsError, match="has a fraction"):
        read(write(tmp_path / "d", {"id": scaled}), dtype="int64")


def test_a_page_that_fails_its_checksum_is_an_error(tmp_path):
    options = {"compression": "none", "use_dictionary": False, "write_page_checksum": True}
    path = write(tmp_path / "a.parquet", {"id": range(100)}, **options)
    path.write_bytes(
        path.read_bytes().replace((50).to_bytes(8, "little"), (306).to_bytes(8, "little"))
    )
    with pytest.raises(TileAssetsError, match=r"a\.parquet.*checksum"):
        read(path)
    assert "checksum" in invoke("inspect", path, code=1)


def test_int96_times_keep_far_dates_and_else_their_nanoseconds(tmp_path):
    far = [datetime(1, 1, 1), datetime(1969, 12, 31, 1, 2, 3, 4), datetime(9999, 12, 31)]
    columns = {"at": far, "each": [[time] for time in far], "id": [1, 2, 3]}
    path = write(tmp_path / "far.parquet", columns, use_deprecated_int96_timestamps=True)
    assert read(path, "at", columns=["at"]) == far
    assert read(path, "each", columns=["each"], pad=True) == columns["each"]
    near = {"at": pa.array([1_700_000_000_123_456_789], pa.timestamp("ns"))}
    path = write(tmp_path / "near.parquet", near, use_deprecated_int96_timestamps=True)
    assert read(path, "at") == [1_700_000_000_123_456_789]
    path = write(tmp_path / "both", near | {"far": far[:1]}, use_deprecated_int96_timestamps=True)
    with pytest.raises(TileAssetsError, match="'at' has nanoseconds, and 'far' has dates"):
        Batches(path)


@pytest.mark.parametrize("order", list(permutations(range(3))), ids=str)
def test_a_tensor_has_the_order_of_axes_that_its_type_says(tmp_path, order):
    expected = np.arange(48.0).reshape(2, 2, 3, 4).transpose(0, *(axis + 1 for axis in order))
    storage = pa.FixedSizeListArray.from_arrays(pa.array(np.arange(48.0)), 24)
    kind = pa.fixed_shape_tensor(pa.float64(), [2, 3, 4], permutation=order)
    tensors = pa.ExtensionArray.from_storage(kind, storage)
    if np.argsort(order).tolist() == list(order):  # For the others PyArrow repeats some values.
        assert np.array_equal(tensors.to_numpy_ndarray(), expected)
    path = write(
        tmp_path / "a.parquet", {"t": tensors, "s": pa.StructArray.from_arrays([tensors], ["t"])}
    )
    assert read(path, "t") == read(path, "s.t") == read(path, "t", pad=True) == expected.tolist()
    assert read(path, "x", columns={"x": ["t"]}) == expected.reshape(2, -1).tolist()


def test_eight_bit_booleans_are_booleans(tmp_path):
    flags = pa.ExtensionArray.from_storage(pa.bool8(), pa.array([0, 1, 7], pa.int8()))
    assert read(write(tmp_path / "a.parquet", {"id": flags})) == [False, True, True]


def test_an_index_that_pandas_wrote_in_some_files_is_left_out(tmp_path):
    needs.extra("pandas")
    import pandas as pd

    frame = pd.DataFrame({"x": [1.0, 2.0, 3.0, 4.0, 5.0]})
    frame.iloc[[4, 0, 1]].to_parquet(tmp_path / "a.parquet")
    frame.to_parquet(tmp_path / "b.parquet")
    assert only(tmp_path) == {"x": [5, 1, 2, 1, 2, 3, 4, 5]}
    assert read(tmp_path / "a.parquet", "__index_level_0__") == [4, 0, 1]
    frame.assign(span=pd.interval_range(0, 5), y=1).to_parquet(tmp_path / "c")
    assert read(tmp_path / "c", "y", columns=["y"]) == [1] * 5
    with pytest.raises(TileAssetsError, match=r"'span' of .* is extension"):
        Batches(tmp_path / "c")


VECTOR = pa.struct(
    {
        "type": pa.int8(),
        "size": pa.int32(),
        "indices": pa.list_(pa.int32()),
        "values": pa.list_(pa.float64()),
    }
)


def test_sparks_vectors_are_dense_lists(tmp_path):
    rows = [
        (1, None, None, [1, 2, 3]),
        (0, 3, [1], [5]),
        (0, 3, [], []),
        None,
        (0, 3, [0, 2], [6, 7]),
    ]
    expected = [[1, 2, 3], [0, 5, 0], [0, 0, 0], [np.nan] * 3, [6, 0, 7]]
    vectors = pa.array(rows, VECTOR)
    columns = {"v": vectors, "s": pa.StructArray.from_arrays([vectors], ["v"]), "id": range(5)}
    batch = only(write(tmp_path / "a.parquet", columns, row_group_size=2))
    np.testing.assert_equal(batch, {"v": expected, "s.v": expected, "id": [0, 1, 2, 3, 4]})
    with pytest.raises(TileAssetsError, match="indices of a sparse vector"):
        only(write(tmp_path / "b.parquet", {"v": pa.array([(0, 3, [3], [5])], VECTOR)}))
    wide = write(tmp_path / "c.parquet", {"v": pa.array([(0, 2**18, [3], [5])] * 2000, VECTOR)})
    with pytest.raises(TileAssetsError, match="Raise memory"):
        Batches(wide)


def test_a_structs_fields_go_by_dotted_names(tmp_path):
    columns = {
        "user": [{"age": 30, "home": {"city": "Oslo", "at": [1.0, 2.0]}}, None],
        "items": [[{"price": 1.5, "name": "a"}, {"price": 2.5, "name": "b"}], []],
        "lookup": pa.array([[("k", 1)], []], pa.map_(pa.string(), pa.int64())),
        "a": [{"b": 1}, {"b": 2}],
        "a.b": [8, 9],
    }
    path = write(tmp_path / "a.parquet", columns)
    chosen = ["user.home.city", "user.age", "items.price", "items.name", "a.b"]
    np.testing.assert_equal(
        only(path, columns=chosen, pad=True, dtype="float32"),
        {
            "user.home.city": ["Oslo", None],
            "user.age": [30, np.nan],
            "items.price": [[1.5, 2.5], [0, 0]],
            "items.price_lengths": [2, 0],
            "items.name": [["a", "b"], ["", ""]],
            "items.name_lengths": [2, 0],
            "a.b": [8, 9],
        },
    )
    with pytest.raises(TileAssetsError, match=r"is a struct\. Name its fields: .*user\.home\.city"):
        Batches(path, columns=["user.home"])
    with pytest.raises(TileAssetsError, match=r"'lookup'.* is map"):
        Batches(path, pad=True)


def test_lists_of_text_bytes_and_dates_are_padded(tmp_path):
    day = date(2024, 5, 1)
    columns = {"t": [["a", None], [], None], "b": [[[b"x"], []], [], []], "d": [[day], [], []]}
    path = write(tmp_path / "a.parquet", columns)
    assert only(path, pad=True) == {
        "t": [["a", None], ["", ""], ["", ""]],
        "t_lengths": [2, 0, 0],
        "b": [[[b"x"], [b""]], [[b""], [b""]], [[b""], [b""]]],
        "b_lengths": [2, 0, 0],
        "b_lengths_1": [[1, 0], [0, 0], [0, 0]],
        "d": [[day], [None], [None]],
        "d_lengths": [1, 0, 0],
    }
    assert only(path, columns=["t"], pad=True, pad_value="<pad>")["t"][1] == ["<pad>"] * 2
    with pytest.raises(TileAssetsError, match="pad=True"):
        Batches(path)


class Keys(encryption.KmsClient):
    def wrap_key(self, key, _):
        return base64.b64encode(key).decode()


@pytest.mark.parametrize("footer_limit", [10**6, 100], ids=["whole", "in sections"])
def test_an_encrypted_column_is_named_and_the_others_are_read(tmp_path, monkeypatch, footer_limit):
    def encrypted(plain_footer):
        chosen = encryption.EncryptionConfiguration(
            "footer", column_keys={"key": ["name", "pay"]}, plaintext_footer=plain_footer
        )
        factory = encryption.CryptoFactory(lambda _: Keys())
        properties = factory.file_encryption_properties(encryption.KmsConnectionConfig(), chosen)
        columns = {"name": list("abcd"), "id": range(4), "pay": [1.0] * 4}
        return write(tmp_path / "a", columns, encryption_properties=properties, row_group_size=2)

    monkeypatch.setattr(catalog, "_footer_limit", lambda _: footer_limit)
    path = encrypted(True)
    assert read(path, columns=["id"]) == [0, 1, 2, 3]
    assert "4 rows" in invoke("inspect", path)
    for name in ("name", "pay"):
        with pytest.raises(TileAssetsError, match=f"'{name}' of .* is encrypted"):
            Batches(path, columns=[name])
    with pytest.raises(TileAssetsError, match="a is encrypted"):
        Batches(encrypted(False).parent)


def test_int96_times_from_a_generator_of_paths(tmp_path):
    times = np.array(["2024-02-29"], "datetime64[ns]")
    write(tmp_path / "a.parquet", {"at": times}, use_deprecated_int96_timestamps=True)
    assert joined(Batches(tmp_path.glob("*.parquet")), "at").tolist() == times.tolist()


@pytest.mark.parametrize("kind", [pa.float64(), pa.decimal128(5, 0)], ids=str)
def test_a_group_of_odd_keys_may_lie_across_row_groups(tmp_path, kind):
    middle = np.nan if kind == pa.float64() else 5
    keys = pa.array([1, middle, middle, 2], kind)
    path = write(tmp_path / "a.parquet", {"key": keys, "id": range(4)}, row_group_size=2)
    batches = Batches(path, columns=["id"], group_by="key", shuffle=False)
    assert joined(batches, "group_sizes").tolist() == [1, 2, 1]


def test_a_key_type_that_arrow_cannot_count_is_named(tmp_path):
    keys = pa.array([1, 1, 2], pa.decimal32(5, 0))
    path = write(tmp_path / "a.parquet", {"key": keys, "id": range(3)})
    with pytest.raises(TileAssetsError, match="'key' holds decimal32"):
        Batches(path, columns=["id"], group_by="key")


@pytest.mark.parametrize("footer", [{"version": "2.4.8"}, {"sql.parquet.row.metadata": "{}"}])
def test_an_early_date_of_spark_2_is_refused_and_another_writers_beside_it_is_not(tmp_path, footer):
    def write_as_spark(day):
        metadata = {f"org.apache.spark.{key}": value for key, value in footer.items()}
        pq.write_table(pa.table({"day": [day]}, metadata=metadata), tmp_path / "b.parquet")

    write(tmp_path / "a.parquet", {"day": [date(1, 1, 1)]})
    write_as_spark(date(2001, 2, 3))
    assert read(tmp_path, "day") == [date(1, 1, 1), date(2001, 2, 3)]
    write_as_spark(date(1582, 10, 4))
    with pytest.raises(TileAssetsError, match=r"'day' of .*b\.parquet has dates before 1582"):
        Batches(tmp_path)
