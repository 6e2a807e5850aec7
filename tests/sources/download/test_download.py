"""`tile-assets download`, always against a server of our own on loopback."""

import json
import shutil
import socket
import ssl
import subprocess
import sys
import tarfile
import time
from email.utils import formatdate
from hashlib import sha256
from pathlib import Path
from types import SimpleNamespace

import pytest
from click.testing import CliRunner

from tests import needs
from tests.building import flip_a_bit
from tests.sources.download.server import npz, serving, tar
from tile_assets._src.cli.main import main
from tile_assets._src.sources.download import transfer
from tile_assets._src.sources.download.archives import BASE_URL

pytestmark = pytest.mark.slow

TRAIN = "npz_tile_xla_train.tar"
CUT = 3 * 2**16


def members(folder="tile/xla/train", seed=0, count=3, size=20_000):
    return {f"npz/{folder}/a.b_-{i}f.npz": npz(seed + i, size) for i in range(count)}


def found(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*.npz")}


@pytest.fixture(autouse=True)
def waits(monkeypatch):
    """The back-off, recorded and not waited for."""
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    waits = []
    monkeypatch.setattr(
        "urllib3.util.retry.time", SimpleNamespace(sleep=waits.append, time=time.time)
    )
    return waits


@pytest.fixture
def server():
    with serving({TRAIN: tar(members())}) as server:
        yield server


@pytest.fixture
def raw(tmp_path):
    return tmp_path / "raw files"


@pytest.fixture
def download(server, raw):
    def run(*options, url=server.url, select=("--split", "train"), fails=False):
        arguments = ["download", "--base-url", url, "--to", str(raw), *select, *options]
        result = CliRunner().invoke(main, arguments, catch_exceptions=False)
        assert result.exit_code == fails, result.output
        return result.output

    return run


def test_fetches_the_tile_collection_and_says_what_comes_next(server, download, raw):
    expected = {}
    for split in ("train", "valid", "test"):
        server.files[f"npz_tile_xla_{split}.tar"] = tar(members(f"tile/xla/{split}"))
        expected |= members(f"tile/xla/{split}")
    output = download(select=())
    assert found(raw) == expected
    assert f"tile-assets build --source '{raw}'" in output
    for text in ("CC BY 4.0", "Phothilimthana", "NeurIPS 2023", "kB of", "3 files"):
        assert text in output
    assert not list(raw.rglob("*.part")), "the archives take no room afterwards"


def test_all_collections_are_asked_for_by_their_official_names(server, download, raw):
    folders = [f"layout/{s}/{k}/train" for s in ("xla", "nlp") for k in ("default", "random")]
    for folder in folders:
        server.files[f"npz_{folder.replace('/', '_')}.tar"] = tar(members(folder, count=1))
    download("--collection", "layout_nlp_random")
    assert server.requests == [("npz_layout_nlp_random_train.tar", None)]
    download("--collection", "all")
    assert (len(server.requests), len(found(raw))) == (5, 7)


def test_the_official_address_is_https():
    assert BASE_URL.startswith("https://")
    assert BASE_URL.endswith("/download.tensorflow.org/data/tpu_graphs/v0")


def test_a_second_run_fetches_nothing(server, download):
    download()
    assert "already in" in download()
    assert len(server.requests) == 1


@pytest.mark.parametrize("old_receipt", [False, True])
@pytest.mark.parametrize("harm", [Path.unlink, lambda path: path.write_text("x"), flip_a_bit])
def test_a_lost_or_damaged_file_is_restored_and_the_others_are_untouched(
    download, raw, harm, old_receipt
):
    def as_first_released():
        sizes = {name.rpartition("/")[2]: len(content) for name, content in members().items()}
        (raw / f".download/{TRAIN}.json").write_text(json.dumps({"version": 1, "sizes": sizes}))

    download()
    if old_receipt:
        as_first_released()
        assert "already in" in download()
        as_first_released()
    first, second, _ = sorted(raw.rglob("*.npz"))
    stamp = second.stat().st_mtime_ns
    harm(first)
    download()
    assert found(raw) == members()
    assert second.stat().st_mtime_ns == stamp


def test_bytes_that_fail_the_servers_checksum_are_never_unpacked(server, download, raw):
    server.quirks = {"checksum": True}
    server.faults.extend([{"flip": True, "cut": CUT}, {}, {"flip": True}, {"flip": True}])
    assert "fails the server's CRC32C" in download("--retries", "2", fails=True)
    assert found(raw) == {}
    assert "CRC32C" in download()
    assert found(raw) == members()


@pytest.mark.parametrize("quirks", [{}, {"dated": True}, {"checksum": True}], ids=str)
def test_a_dropped_connection_resumes_with_a_range(server, download, raw, quirks):
    server.quirks = quirks
    server.faults.append({"cut": CUT})
    download()
    assert server.requests == [
        (TRAIN, None),
        (TRAIN, f"bytes={CUT - 2**16 * ('dated' in quirks)}-"),
    ]
    assert found(raw) == members()


@pytest.mark.parametrize(
    "quirks",
    [
        {"ignores_range": True},
        {"no_validator": True},
        {"no_length": True},
        {"shift": -1000},
        {"shift": 1000},
        {"most": 100_000},
        {"gzip": True},
    ],
    ids=str,
)
def test_odd_servers_still_give_the_right_files(server, download, raw, quirks):
    server.quirks = quirks
    server.faults.append({"cut": CUT})
    download()
    assert found(raw) == members()
    assert len(server.requests) > 1


@pytest.mark.parametrize("size", [100, 20_000, 30_000], ids=["shorter", "as long", "longer"])
@pytest.mark.parametrize("quirk", ["none", "ignores_if_range", "no_validator"])
def test_a_file_that_changed_is_never_spliced(server, download, raw, quirk, size):
    changed = members(seed=10, size=size)
    server.quirks = {quirk: True}
    server.faults.append({"cut": CUT, "then": tar(changed)})
    assert "Starting over" in download()
    assert found(raw) == changed


@pytest.mark.parametrize("first", [{}, {"dated": True}], ids=str)
def test_a_206_that_names_no_version_is_not_taken_on_trust(server, download, raw, first):
    server.faults.append({"cut": CUT, "then": tar(members(seed=10)), **first})
    server.faults.append({"no_validator": True, "ignores_if_range": True})
    assert "Starting over" in download()
    assert found(raw) == members(seed=10)


def test_waits_double_and_heed_retry_after(server, download, waits):
    busy = {"status": 429, "headers": {"Retry-After": 20}}
    server.faults.extend([{"status": 503}, {"status": 500}, {"status": 502}, busy])
    for asked in (formatdate(time.time() + 45, usegmt=True), 9999, "soon"):
        server.faults.append({"status": 503, "headers": {"Retry-After": asked}})
    download("--retries", "7")
    assert waits == [2, 4, 20, pytest.approx(45, abs=10), 60, 60]


def test_failures_that_make_headway_do_not_use_up_the_retries(server, download, raw):
    server.faults.extend([{"cut": 2**16}] * 6)
    download("--retries", "1")
    assert found(raw) == members()


def test_a_server_that_never_gets_further_is_given_up_on(server, download, raw):
    server.faults.extend([{"cut": CUT, "ignores_range": True}] * 50)
    assert "Gave up after 3 attempts" in download("--retries", "2", fails=True)
    assert found(raw) == {}


def test_a_stalled_server_is_left_and_tried_again(server, download, raw, monkeypatch):
    monkeypatch.setattr(transfer, "_TIMEOUT", 0.5)
    server.faults.append({"cut": CUT, "stall": True})
    assert "timed out" in download()
    assert found(raw) == members()


def test_a_refused_connection_is_explained(download):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        url = f"http://me:secret@127.0.0.1:{closed.getsockname()[1]}"
        output = download(url=url, fails=True)
    assert "refused" in output
    assert "secret" not in output


def test_a_missing_archive_fails_at_once(server, download, waits):
    server.files.clear()
    assert f"{server.url}/{TRAIN}: the server answered 404" in download(fails=True)
    assert waits == []


@pytest.mark.parametrize("form", ["{}", "ftp://{}", "http://{}/?key=1", "http://[{}"])
def test_an_address_that_cannot_work_is_refused(server, download, form):
    output = download(url=form.format(f"127.0.0.1:{server.server_port}"), fails=True)
    assert "not the address of a folder" in output
    assert server.requests == []


def test_a_killed_download_leaves_no_npz_and_the_next_run_resumes(server, download, raw):
    server.faults.append({"cut": CUT, "stall": True})
    command = ["download", "--base-url", server.url, "--to", raw, "--split", "train"]
    part = raw / ".download" / f"{TRAIN}.part"
    with subprocess.Popen([sys.executable, "-m", "tile_assets", *command]) as process:
        while process.poll() is None and not (part.exists() and part.stat().st_size == CUT):
            time.sleep(0.02)
        process.kill()
    assert found(raw) == {}
    download()
    assert server.requests[-1] == (TRAIN, f"bytes={CUT}-")
    assert found(raw) == members()


def test_two_runs_at_once_fetch_an_archive_once(server, raw):
    server.faults.append({"stall": True, "no_length": True})
    command = [sys.executable, "-m", "tile_assets", "download", "--base-url", server.url]
    command += ["--to", raw, "--split", "train"]
    with subprocess.Popen(command) as first:
        while first.poll() is None and not server.requests:
            time.sleep(0.02)
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as second:
            said = second.stderr.readline()
            server.release.set()
    assert "waiting for another download" in said
    assert (first.returncode, second.returncode, len(server.requests)) == (0, 0, 1)
    assert found(raw) == members()


def test_a_failure_while_unpacking_leaves_whole_files_and_the_archive(
    server, download, raw, monkeypatch
):
    copies = []

    def fill_the_disk(source, copy):
        copies.append(copy.write(source.read(100 if copies else None)))
        if len(copies) == 2:
            raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(shutil, "copyfileobj", fill_the_disk)
        assert "No space left" in download(fails=True)
    assert found(raw) == members(count=1)
    download()
    assert found(raw) == members()
    assert len(server.requests) == 1


def test_too_little_room_is_refused_before_the_transfer(download, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=600_000))
    assert "600.0 kB free" in download(fails=True)


def test_only_plain_npz_files_of_the_split_are_unpacked(server, download, raw, tmp_path):
    def special(name, kind):
        info = tarfile.TarInfo(f"npz/tile/xla/train/{name}.npz")
        info.type, info.linkname = kind, str(tmp_path / "elsewhere")
        return info

    unwanted = [
        "../tile/xla/train/up.npz",
        f"{tmp_path}/tile/xla/train/absolute.npz",
        "npz/tile/xla/train/../../../../../up.npz",
        "npz/tile/xla/train/._resource_fork.npz",
        "npz/tile/xla/train/notes.txt",
        "npz/tile/xla/valid/other_split.npz",
        special("symbolic", tarfile.SYMTYPE),
        special("hard", tarfile.LNKTYPE),
        special("pipe", tarfile.FIFOTYPE),
    ]
    executable = tarfile.TarInfo("./npz/tile/xla/train/good.npz")
    executable.mode = 0o4777
    server.files[TRAIN] = tar(dict.fromkeys(unwanted, b"") | {executable: npz(0)})
    output = download()
    good = raw / "npz/tile/xla/train/good.npz"
    assert [p for p in tmp_path.rglob("*") if not (p.is_dir() or ".download" in p.parts)] == [good]
    assert good.stat().st_mode & 0o7111 == 0
    assert "left out" in output
    assert "and 4 more" in output


def test_a_link_out_of_the_target_is_not_followed(download, raw, tmp_path):
    (tmp_path / "elsewhere").mkdir()
    raw.mkdir()
    (raw / "npz").symlink_to(tmp_path / "elsewhere")
    assert "outside" in download(fails=True)
    assert not list((tmp_path / "elsewhere").iterdir())


def _second_header(archive):
    return archive.index(b"npz/tile/xla/train/a.b_-1f")


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda _: b"<html>Sign in</html>", "not a valid tar"),
        (lambda good: good[:CUT], "not a valid tar"),
        (lambda good: good[: _second_header(good)], "cut or damaged"),
        (lambda good: good.replace(b"a.b_-1f", b"a.b_-9f"), "cut or damaged"),
        (lambda _: tar(members("tile/xla/test")), "no npz file in tile/xla/train"),
    ],
)
def test_a_bad_archive_unpacks_nothing_and_is_not_kept(server, download, raw, spoil, cause):
    good = server.files[TRAIN]
    server.files[TRAIN] = spoil(good)
    assert cause in download(fails=True)
    assert found(raw) == {}
    server.files[TRAIN] = good
    download()
    assert found(raw) == members()


def test_https_checks_the_certificate_and_never_falls_back_to_http(
    server, download, raw, tmp_path, monkeypatch, waits
):
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    request = "req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    subprocess.run(
        [needs.program("openssl"), *request.split(), "-keyout", key, "-out", certificate],
        check=True,
        capture_output=True,
    )
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate, key)
    with serving(server.files, tls) as secure:
        assert "certificate is not trusted" in download(url=secure.url, fails=True)
        monkeypatch.setenv("REQUESTS_CA_BUNDLE", str(certificate))
        secure.faults.append({"status": 302, "headers": {"Location": f"{server.url}/{TRAIN}"}})
        assert "not HTTPS" in download(url=secure.url, fails=True)
        assert server.requests == waits == []
        secure.faults.extend([{"status": 302, "headers": {"Location": f"/{TRAIN}"}}, {"cut": CUT}])
        download(url=secure.url)
    assert found(raw) == members()


def test_a_chunked_reply_without_an_etag_continues_the_part(server, download, raw):
    server.quirks = {"chunked": True, "dated": True}
    server.faults.append({"cut": CUT})
    assert "Starting over" not in download()
    assert (found(raw), len(server.requests)) == (members(), 2)


@pytest.mark.parametrize("url", ["http://me:hush/hush@127.0.0.1/x", "me:hush@127.0.0.1/x"])
def test_the_password_of_a_malformed_address_is_not_shown(download, url):
    output = download(url=url, fails=True)
    assert "127.0.0.1/x' is not the address" in output
    assert "hush" not in output


def test_a_bucket_is_no_place_to_download_to(download, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert "needs a local path" in download("--to", "s3://mine/raw", fails=True)
    assert not (tmp_path / "s3:").exists()


def test_an_official_archive_with_another_checksum_is_kept_until_it_is_accepted(
    server, download, raw, monkeypatch
):
    module, actual = (
        "tile_assets._src.sources.download.fetch",
        sha256(server.files[TRAIN]).hexdigest(),
    )
    monkeypatch.setattr(f"{module}.OFFICIAL_URLS", [server.url.rstrip("/")])
    assert f"--accept-sha256 {actual}" in download(fails=True)
    assert found(raw) == {}
    assert (raw / ".download" / f"{TRAIN}.part").read_bytes() == server.files[TRAIN]
    download("--accept-sha256", "0" * 64, fails=True)
    archive = server.files.pop(TRAIN)  # It is not needed again.
    download("--accept-sha256", actual.upper())
    assert found(raw) == members()

    shutil.rmtree(raw)
    server.files[TRAIN] = archive
    monkeypatch.setattr(f"{module}.SHA256", {TRAIN: actual})
    download()
    assert found(raw) == members()
