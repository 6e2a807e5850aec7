"""From the user's words to an engine."""

from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager

from tile_assets._arguments import whole
from tile_assets._engines.local import Engine, LocalEngine
from tile_assets._errors import TileAssetsError
from tile_assets._sizes import parse_size

_DRIVER = 320 * 10**6
"""What Python, Dagster and the libraries take out of a memory budget."""


@contextmanager
def open_engine(
    name: str,
    *,
    workers: int | None = None,
    memory: int | str | None = None,
    master: str | None = None,
    spark_conf: Sequence[str] = (),
) -> Iterator[Engine]:
    if name == "spark":
        from tile_assets._engines.cluster import SparkEngine, spark_session

        with spark_session(master, spark_conf) as session:
            yield SparkEngine(session)
        return
    if name != "local":
        raise TileAssetsError(f"There is no engine {name!r}. Use local or spark.")
    if master or spark_conf:
        raise TileAssetsError("--master and --spark-conf apply to Spark. Add --engine spark.")
    budget = None if memory is None else max(parse_size(memory) - _DRIVER, 0)
    with closing(
        LocalEngine(None if workers is None else whole("workers", workers, 1), budget)
    ) as engine:
        yield engine
