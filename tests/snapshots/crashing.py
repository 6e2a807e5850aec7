"""What a kill would leave behind, and what our readers then see."""

import itertools
import os
import threading
from contextlib import contextmanager

import pytest

from tests.building import copy_output, dead_pid
from tile_assets import TileAssetsError, scan
from tile_assets._src.kinds import kind_of
from tile_assets._src.storage import local_files
from tile_assets._src.storage.bucket_path import BucketPath
from tile_assets._src.tables.registry import tables_of


@contextmanager
def before_every_step(out, act, thinned=False):
    """Before each call that changes what a folder of the output shows."""

    lock, new_files = threading.Lock(), itertools.count()

    def act_before(path):
        # Until a commit names it, one new file in the store is much like the next.
        is_new_file = "/_state/files/" in path or "/_state/finished/" in path
        if not (thinned and is_new_file and next(new_files) % 7):
            act()

    def watched(step):
        def take(*paths, **options):
            path = str(paths[-1])
            is_visible = not any(part in path for part in ("dagster", "draft", "locks", "staging"))
            if path.startswith(f"{out}/") and is_visible:
                with lock:
                    act_before(path)
            return step(*paths, **options)

        return take

    def watched_request(step, changed):
        def take(*arguments, **options):
            if not str(arguments[changed]).startswith(f"{out}/"):
                return step(*arguments, **options)
            with lock:
                act_before(str(arguments[changed]))
                return step(*arguments, **options)

        return take

    with pytest.MonkeyPatch.context() as patch:
        for name, changed in (("write_bytes", 0), ("copy_from", 0), ("unlink", 0)):
            patch.setattr(BucketPath, name, watched_request(getattr(BucketPath, name), changed))
        for name in ("replace", "link", "unlink"):
            patch.setattr(os, name, watched(getattr(os, name)))
        patch.setattr(local_files, "swap_folders", watched(local_files.swap_folders))
        yield


def as_if_killed(out, to):
    """A copy whose leases belong to a process that has ended."""
    copy_output(out, to)
    ended = dead_pid()
    for lease in to.glob("_state/leases/*"):
        lease.write_text(lease.read_text().replace(f':{os.getpid()}"', f':{ended}"'))
    return to


@contextmanager
def at_every_step(out, folder, thinned=False):
    steps = []
    with before_every_step(
        out, lambda: steps.append(as_if_killed(out, folder / f"at{len(steps)}")), thinned
    ):
        yield steps


def seen(out, snapshot=None, collection="tile_xla"):
    """Every table that `scan` gives, in a form that can be compared."""
    found = {}
    for table in (*tables_of(kind_of(collection)), "examples"):
        try:
            rows = scan(table, None, collection, out, snapshot=snapshot).collect()
        except TileAssetsError as error:
            if "is not built" not in str(error):
                raise
        else:
            found[table] = (
                rows.columns,
                repr(rows.rows()) if len(rows) < 1000 else rows.hash_rows().to_list(),
            )
    return found
