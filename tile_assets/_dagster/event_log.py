"""Cheaper events for short-lived processes.

Dagster's SQLite event log builds an engine, compiles the statement and checkpoints the database
for every event, which is most of what a small build costs. Kept connections avoid all three.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import dagster as dg
import sqlalchemy
from dagster._core.storage.event_log import SqliteEventLogStorage


@contextmanager
def kept_connections(instance: dg.DagsterInstance) -> Iterator[None]:
    storage = instance.event_log_storage
    if type(storage) is not SqliteEventLogStorage or "_connect" in vars(storage):
        yield
        return
    connect_afresh, lock = storage._connect, threading.RLock()
    engines: dict[str, sqlalchemy.Engine] = {}

    @contextmanager
    def connect(shard: str) -> Iterator[sqlalchemy.Connection]:
        with lock:
            if shard not in engines:
                with connect_afresh(shard):  # Creates the database.
                    url = storage.conn_string_for_shard(shard)
                engines[shard] = sqlalchemy.create_engine(url, connect_args={"timeout": 30})
                sqlalchemy.event.listen(engines[shard], "connect", _sync_at_checkpoints)
            with engines[shard].begin() as connection:
                yield connection

    vars(storage)["_connect"] = connect
    try:
        yield
    finally:
        del vars(storage)["_connect"]
        for engine in engines.values():
            engine.dispose()


def _sync_at_checkpoints(
    connection: sqlalchemy.engine.interfaces.DBAPIConnection, _: object
) -> None:
    """With a write-ahead log, a power cut can then lose the last events, but corrupts nothing."""
    connection.cursor().execute("PRAGMA synchronous=NORMAL")
