"""Writers of one split of records in a bucket take turns, whichever machines they are on."""

import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import pytest

from tests.building import dead_pid, later
from tile_assets import TileAssetsError, tfrecord
from tile_assets._src.storage import bucket_lock
from tile_assets._src.storage.bucket_path import BucketPath
from tile_assets._src.storage.uri import resolve_uri
from tile_assets._src.tfrecord.description import SUFFIX
from tile_assets._src.utils.machine import has_died, this_host, this_process

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def impatient(monkeypatch):
    monkeypatch.setattr(bucket_lock, "_PAUSE_SECONDS", 0.2)


def ids(folder):
    return [record["id"] for record in tfrecord.read(folder)]


def test_a_writer_waits_for_another_machine_for_longer_than_a_claim_lasts(
    bucket, monkeypatch, caplog
):
    def slow_records():
        yield {"id": 0}
        has_begun.set()
        time.sleep(12)
        events.append("the first has its records")
        yield {"id": 1}

    def later_records():
        events.append("the second begins")
        yield from ({"id": n} for n in (7, 8, 9))

    monkeypatch.setattr(bucket_lock, "_EXPIRY_SECONDS", 10)
    monkeypatch.setattr(bucket_lock, "this_process", lambda: "elsewhere:1")
    has_begun, events = threading.Event(), []
    with ThreadPoolExecutor() as threads:
        first = threads.submit(tfrecord.write, slow_records(), bucket, examples_per_file=1)
        assert has_begun.wait(60)
        tfrecord.write(later_records(), bucket, examples_per_file=1)
    assert first.result().records == 2
    assert caplog.text.count("waiting for the process elsewhere:1") == 1
    assert events == ["the first has its records", "the second begins"]
    assert ids(bucket) == [7, 8, 9]
    assert not (resolve_uri(bucket) / ".train.lock").files()


def test_of_writers_that_start_together_only_one_holds_the_lock(bucket):
    def hold(number):
        with (resolve_uri(bucket) / "lock").lock_among_machines():
            events.append(number)
            time.sleep(0.1)
            events.append(number)

    events = []
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(hold, range(4)))
    assert events[::2] == events[1::2]
    assert set(events) == {0, 1, 2, 3}


@pytest.mark.parametrize(
    ("host", "expiry"),
    [(this_host(), 300), ("elsewhere", 1)],
    ids=["here", "elsewhere"],
)
def test_a_killed_writers_claim_is_removed(bucket, monkeypatch, caplog, host, expiry):
    monkeypatch.setattr(bucket_lock, "_EXPIRY_SECONDS", expiry)
    (claim := resolve_uri(bucket) / ".train.lock/left").write_text(f"{host}:{dead_pid()}")
    tfrecord.write([{"id": 1}], bucket)
    assert ids(bucket) == [1]
    assert not claim.exists()
    assert f"waiting for the process {this_host()}" not in caplog.text


@pytest.mark.parametrize("staged", [0, 1])
def test_a_writer_that_has_lost_its_turn_says_so_and_harms_nothing(bucket, staged):
    def interrupted():
        yield from ({"id": n} for n in range(staged))
        (resolve_uri(bucket) / ".train.lock").remove_tree()  # As after it has expired.
        second.append(threads.submit(tfrecord.write, later(), bucket, examples_per_file=1))
        assert has_taken_over.wait(60)
        yield {"id": 5}

    def later():
        yield {"id": 7}
        has_taken_over.set()
        assert has_failed.wait(60)
        yield {"id": 8}

    has_taken_over, has_failed, second = threading.Event(), threading.Event(), []
    with ThreadPoolExecutor() as threads:
        with pytest.raises(TileAssetsError, match="Another writer has taken over"):
            tfrecord.write(interrupted(), bucket, examples_per_file=1)
        has_failed.set()
    assert second[0].result().records == 2
    assert ids(bucket) == [7, 8]


@pytest.mark.parametrize(
    ("step", "ending"),
    [
        ("write_bytes", "journal.json"),
        ("unlink", SUFFIX),
        ("unlink", ".tfrecord"),
        ("unlink", ".part"),
        ("write_bytes", SUFFIX),
    ],
)
def test_a_writer_that_loses_its_turn_while_it_publishes_leaves_the_others_records(
    bucket, monkeypatch, step, ending
):
    real = getattr(BucketPath, step)

    def write(numbers):
        tfrecord.write(({"id": n} for n in numbers), bucket, examples_per_file=1)

    def overtaken(path, *arguments, **options):
        real(path, *arguments, **options)
        if path.name.endswith(ending):
            patch.undo()
            (resolve_uri(bucket) / ".train.lock").remove_tree()
            write(range(10, 16))

    write(range(6))
    with monkeypatch.context() as patch:
        patch.setattr(BucketPath, step, overtaken)
        with pytest.raises(TileAssetsError, match="Another writer has taken over"):
            write([98, 99])
    assert ids(bucket) == [10, 11, 12, 13, 14, 15]


def test_checking_a_turn_renews_the_claim_only_once_the_clock_has_moved(bucket, monkeypatch):
    with (folder := resolve_uri(bucket) / "lock").lock_among_machines() as is_held:
        (before,) = folder.files().values()
        assert is_held()
        assert list(folder.files().values()) == [before]
        for seconds in (100, -600):
            before = folder.files()
            later(monkeypatch, seconds, bucket_lock)
            assert is_held()
            assert folder.files() != before


@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux has namespaces of process ids.")
@pytest.mark.parametrize(
    ("reader", "other"),
    [("os.stat", Mock(st_ino=1)), ("pathlib.Path.read_text", "another boot id")],
    ids=["container", "cloned machine"],
)
def test_a_process_elsewhere_with_this_host_name_is_not_taken_for_dead(monkeypatch, reader, other):
    pid = dead_pid()
    with monkeypatch.context() as patch:
        patch.setattr("os.getpid", lambda: pid)
        here = this_process()
        patch.setattr(reader, lambda path: other)
        elsewhere = this_process()
    assert has_died(here)
    assert not has_died(elsewhere)


def test_a_writer_that_is_interrupted_while_it_claims_leaves_no_claim(bucket, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(BucketPath, "files", Mock(side_effect=KeyboardInterrupt))
        with pytest.raises(KeyboardInterrupt):
            tfrecord.write([{"id": 1}], bucket)
    assert not resolve_uri(bucket).files()
