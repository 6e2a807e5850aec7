"""What a build asks of a server, and what it does when the server misbehaves."""

import json
from contextlib import nullcontext

import pytest

from tests.bucket_server import SECRET
from tests.building import assert_same_tables, build, copy_output, files_in, status, table_files
from tests.invoking import invoke
from tests.npz_files import layout_arrays, layout_path, save, tile_arrays, tile_path, tile_source
from tests.snapshots.crashing import seen
from tile_assets import Batches, Project, TileAssetsError, scan
from tile_assets._src.snapshots import plain_folders
from tile_assets._src.storage import client
from tile_assets._src.storage.bucket_path import BucketPath
from tile_assets._src.storage.uri import resolve_uri
from tile_assets._src.utils.prefetch import prefetch

pytestmark = pytest.mark.slow


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(client, "_RETRIES", 1)
    monkeypatch.setattr("tile_assets._src.build.builder.RETRY_DELAYS", (0,))


@pytest.mark.parametrize("scheme", client.CREDENTIALS)
def test_without_the_fixture_no_client_can_be_made(scheme):
    with (
        pytest.raises(TileAssetsError, match=r"cannot be used|no usable credentials"),
        client.requesting(f"{scheme}://b", ""),
    ):
        pass


def test_an_idle_build_reads_no_file_and_a_changed_etag_is_read_again(
    bucket, bucket_server, source, tmp_path
):
    remote, out = (
        copy_output(tile_source(source, 150), resolve_uri(bucket) / "npz"),
        f"{bucket}/out",
    )
    build(str(remote), out)
    bucket_server.behave(faults=[403], only=r"\.(npz|parquet)$")
    assert build(None, out).rebuilt == {}
    requests = bucket_server.behave()
    assert (requests["failed"], requests["COPY"], requests.total() < 120) == (0, 0, True)

    save(tile_path(source, "train_007"), tile_arrays(999))
    tile_path(remote, "train_007").write_bytes(tile_path(source, "train_007").read_bytes())
    assert build(None, out).rebuilt["tile_xla/config"] == 1
    build(source, tmp_path / "clean")
    assert_same_tables(out, tmp_path / "clean")
    assert not any(SECRET.encode() in path.read_bytes() for path in files_in(out))


def test_a_listing_goes_on_past_a_thousand_keys(bucket, bucket_server, source, out):
    remote = copy_output(tile_source(source, 2, 1), resolve_uri(bucket))
    list(prefetch(lambda n: (remote / f"tile/xla/train/a{n}.txt").write_text(""), range(1001)))
    build(bucket, out)
    assert scan("file", out=out).collect()["split"].to_list() == ["train", "train", "valid"]


@pytest.mark.parametrize("faults", [[503, 500, "drop"], ["lose"]])
def test_throttling_errors_and_lost_replies_change_nothing(
    bucket, bucket_server, source, out, faults
):
    copy_output(tile_source(source), resolve_uri(bucket) / "npz")
    bucket_server.behave(faults=faults, every=7)
    assert build(f"{bucket}/npz", f"{bucket}/out").snapshot == 1
    rows = sum(len(batch["y"]) for batch in Batches.from_table(out=f"{bucket}/out"))
    assert bucket_server.behave()["failed"] > 10
    build(source, out)
    assert (rows, seen(f"{bucket}/out")) == (36, seen(out))
    assert_same_tables(f"{bucket}/out", out)


@pytest.mark.parametrize("fault", ["lose", 409])
def test_a_commit_that_is_unanswered_or_meets_another_is_made_once(
    bucket, bucket_server, source, fault
):
    build(tile_source(source), bucket)
    bucket_server.behave(faults=[fault], only="PUT .*snapshots", most=1)
    assert build(None, bucket, seed=1, max_configs=3).snapshot == 2
    assert bucket_server.behave()["failed"] == 1
    assert len(Project(out=bucket).history()) == 2


@pytest.mark.parametrize("cut", ["GET .*npz", "PUT .*parquet", "PUT .*snapshots", "COPY"])
def test_a_build_that_is_cut_off_loses_nothing_and_gc_clears_what_it_left(
    bucket, bucket_server, source, out, impatient, cut
):
    remote, there = copy_output(tile_source(source), resolve_uri(bucket) / "npz"), f"{bucket}/out"
    build(remote, there, on_bad_file="skip")
    before = seen(there)
    copy_output(tile_source(source, 5), remote)
    bucket_server.behave(faults=["drop"], only=cut)
    with pytest.raises(TileAssetsError, match="even when tried again"):
        build(None, there)
    bucket_server.behave()
    build(source, out)
    assert seen(there) == (seen(out) if cut == "COPY" else before)
    build(None, there)
    assert_same_tables(there, out)
    Project(out=there).gc("0s")
    kept = [path for path in files_in(f"{there}/_state/files") if path.suffix != ".json"]
    assert {p.read_bytes() for p in kept} == {p.read_bytes() for p in table_files(out)}


@pytest.mark.parametrize("rules", [{"unconditional": True}, {"faults": [501], "only": "if absent"}])
def test_a_server_without_conditional_puts_is_refused(bucket, bucket_server, source, rules):
    bucket_server.behave(**rules)
    with pytest.raises(TileAssetsError, match="lacks conditional puts"):
        build(tile_source(source), bucket)
    assert not files_in(f"{bucket}/_state/snapshots")


@pytest.mark.parametrize("flag", ["--source", "--out"])
def test_a_wrong_url_is_named_at_once_and_never_becomes_a_folder(
    bucket, bucket_server, source, out, tmp_path, monkeypatch, flag
):
    def refusal(url):
        places = {"--source": tile_source(source), "--out": out, flag: url}
        return invoke("build", *(word for each in places.items() for word in each), code=1)

    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path / "here")
    assert "There is no bucket s3://absent" in refusal("s3://absent/x")
    assert "hdfs:// is not a known scheme" in refusal("hdfs://127.0.0.1/x")
    assert SECRET not in refusal(f"s3://me:{SECRET}@bucket/x")
    bucket_server.behave(faults=[403])
    printed = refusal(f"{bucket}/x")
    assert "was refused" in printed
    assert "AWS_ACCESS_KEY_ID" in printed
    assert SECRET not in printed
    assert bucket_server.behave()["failed"] <= 2
    assert list((tmp_path / "here").iterdir()) == []


def test_the_plain_folders_can_be_turned_off_and_on(bucket, source, out):
    save(layout_path(source, "one"), layout_arrays())
    build(tile_source(source), out)
    build(source, bucket)
    invoke("build", "--out", bucket, "--no-plain-folders", "--collection", "tile_xla")
    assert table_files(bucket) == []
    build(None, bucket)
    assert (table_files(bucket), status(bucket)["current"], seen(bucket)) == ([], True, seen(out))
    assert build(None, bucket, plain_folders=True).rebuilt == {}
    assert_same_tables(bucket, out)


@pytest.mark.parametrize("fault", [403, 503])
def test_a_sample_whose_marker_cannot_be_read_never_passes_for_real(
    bucket, bucket_server, source, out, impatient, fault
):
    files = [str(path.relative_to(source)) for path in tile_source(source).rglob("*.npz")]
    (source / "SYNTHETIC.json").write_text(json.dumps({"files": files}))
    there = str(copy_output(source, resolve_uri(bucket) / "npz"))
    build(there, out)
    bucket_server.behave(faults=[fault], only="SYNTHETIC")
    with pytest.raises((TileAssetsError, OSError), match="SYNTHETIC"):
        build(there, out)
    assert len(Project(out=out).history()) == 1


def test_an_overtaken_build_puts_back_the_plain_files_that_it_removed(bucket, source, monkeypatch):
    build(tile_source(source, 1, 1), bucket, splits=["train"])
    update, expected = plain_folders._update_table, []

    def overtaken(*arguments):
        monkeypatch.setattr(plain_folders, "_update_table", update)
        build(source, bucket, splits=["valid"])
        expected.extend(table_files(bucket))
        return update(*arguments)

    monkeypatch.setattr(BucketPath, "lock", lambda _: nullcontext())  # Another machine.
    monkeypatch.setattr(plain_folders, "_update_table", overtaken)
    build(source, bucket, splits=["train"])
    assert table_files(bucket) == expected
    assert any("split=valid" in str(path) for path in expected)


def test_keys_that_only_read_are_enough_to_export(bucket, bucket_server, source, tmp_path):
    build(tile_source(source), bucket)
    bucket_server.behave(faults=[403], only="^(PUT|POST|DELETE|COPY)")
    assert "36 records" in invoke("export", "--out", bucket, "--to", tmp_path / "records")


def test_a_key_with_two_slashes_is_named(bucket, bucket_server):
    bucket_server._ask("PUT", f"{bucket.removeprefix('s3://')}/npz/a//b", b"x")
    with pytest.raises(TileAssetsError, match=r"a//b.*Rename or remove"):
        resolve_uri(f"{bucket}/npz").listed()


@pytest.fixture
def limits(monkeypatch):
    def shorten(**given):
        for name, value in given.items():
            monkeypatch.setattr(client, name, value)
        client._store.cache_clear()

    yield shorten
    client._store.cache_clear()


def test_a_copy_or_an_upload_may_be_silent_for_longer_than_a_read(
    bucket, bucket_server, impatient, limits
):
    limits(_SILENCE="1s")
    large, copy = resolve_uri(bucket) / "large", resolve_uri(bucket) / "copy"
    bucket_server.behave(faults=["pause"], only="^(PUT|COPY|GET)")
    large.write_bytes(bytes(100_000))
    copy.copy_from(large, None)
    with pytest.raises(OSError, match="even when tried again"):
        copy.read_bytes()
    requests = bucket_server.behave()
    assert (requests["PUT"], requests["COPY"], copy.read_bytes()) == (1, 1, bytes(100_000))


@pytest.mark.parametrize("request_", ["COPY", "PUT .*parquet"])
def test_a_stalled_copy_or_upload_times_out_and_the_build_tries_again(
    bucket, bucket_server, source, out, limits, monkeypatch, request_
):
    # On a busy machine, other requests may time out too.
    monkeypatch.setattr("tile_assets._src.build.builder.RETRY_DELAYS", (0,) * 5)
    bucket_server.behave()  # So that the request that made the bucket is not counted.
    build(tile_source(source), f"{bucket}/clean")
    limits(_LONGEST_REQUEST="1500ms")
    usual = bucket_server.behave(faults=["pause"], only=request_, most=1)
    build(source, f"{bucket}/stalled")
    requests, kind = bucket_server.behave(), request_.split()[0]
    assert requests["failed"] == 1
    assert requests[kind] > usual[kind]
    build(source, out)
    assert_same_tables(f"{bucket}/stalled", out)


def test_the_users_own_time_limit_is_kept(bucket, bucket_server, impatient, monkeypatch):
    monkeypatch.setenv("AWS_TIMEOUT", "1s")
    bucket_server.behave(faults=["pause"], only="PUT")
    with pytest.raises(OSError, match="even when tried again"):
        (resolve_uri(bucket) / "large").write_bytes(bytes(100_000))
