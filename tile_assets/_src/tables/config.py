import numpy as np
import polars as pl

from tile_assets._src.schema.columns import CONFIG_ID, FILE_ID
from tile_assets._src.schema.runs import positions, repeated
from tile_assets._src.tables.checks import WarningCheck, each_file
from tile_assets._src.tables.inputs import Graphs
from tile_assets._src.tables.noise import SPREAD_EXCEEDS_NOISE
from tile_assets._src.tables.table import table
from tile_assets._src.utils.numbers import Ints

IMPLAUSIBLE_GAP = 50
_PLAUSIBLE = WarningCheck(
    "plausible_runtimes",
    f"Among a file's sorted runtimes, none is over {IMPLAUSIBLE_GAP} times the one before.",
    "with implausible runtimes",
    each_file(lambda file: file.implausible),
)


def is_implausible(runtime: Ints) -> bool:
    if runtime.max() / IMPLAUSIBLE_GAP <= runtime.min():
        return False
    ordered = np.sort(runtime)
    return bool((ordered[1:] / IMPLAUSIBLE_GAP > ordered[:-1]).any())


@table(
    per="config",
    columns=lambda kind, _: (FILE_ID, CONFIG_ID, *kind.config_columns),
    version=1,
    warnings=[_PLAUSIBLE, SPREAD_EXCEEDS_NOISE],
)
def config(graphs: Graphs) -> pl.DataFrame:
    """One row for each compiler configuration."""
    # A kind that streams has written its rows already, while its file was being read.
    counts = [len(graph.config_runtime) for graph in graphs.each]
    keys = {"file_id": repeated(graphs.by_id, counts), "config_id": positions(counts)}
    return pl.DataFrame(keys).hstack(graphs.kind.config_values(graphs.each))
