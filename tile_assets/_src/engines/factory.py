"""Opens the engine that the options ask for."""

from collections.abc import Iterator
from contextlib import closing, contextmanager

from tile_assets._src.engines.local_engine import Engine, LocalEngine
from tile_assets._src.errors import Option, TileAssetsError
from tile_assets._src.options import Options
from tile_assets._src.utils.sizes import parse_size

_MAIN_PROCESS_BYTES = 320 * 10**6
"""What Python, the libraries and perhaps Dagster take out of a memory budget."""


@contextmanager
def open_engine(options: Options) -> Iterator[Engine]:
    if options.engine == "spark":
        from tile_assets._src.engines.spark_engine import SparkEngine, spark_session

        with spark_session(options.master, options.spark_conf) as session:
            yield SparkEngine(session)
        return
    if options.master or options.spark_conf:
        raise TileAssetsError(
            Option("master"),
            " and ",
            Option("spark_conf"),
            " apply to Spark. Add ",
            Option("engine", "spark"),
            ".",
        )
    budget = None
    if options.memory is not None:
        budget = max(parse_size(options.memory) - _MAIN_PROCESS_BYTES, 0)
    with closing(LocalEngine(options.workers, budget)) as engine:
        yield engine
