"""Write a Spark frame as Parquet that `Batches` can read."""

import inspect
import os
import re
import shutil
import uuid
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from tile_assets._src.errors import TileAssetsError, format_list, import_extra, suggest
from tile_assets._src.loaders.rows.batches import Batches
from tile_assets._src.loaders.rows.catalog import Catalog
from tile_assets._src.loaders.rows.outputs import name_outputs

if TYPE_CHECKING:
    from pyspark.sql import DataFrame


_FOLDER = re.compile(r"batches-[0-9a-f]{32}")
# Small row groups let a rank read only its share, and let a shuffle mix many places.
_WRITER_OPTIONS = {
    "compression": "zstd",
    "parquet.block.size": 16 * 1024 * 1024,
    "parquet.block.row.count.limit": 65_536,
}


@dataclass(frozen=True)
class CachedFrame:
    """A path and some options, to pickle and send to each rank. `with` deletes it at the end."""

    path: Path
    rows: int
    options: Mapping[str, Any]

    def open(self, **options: Any) -> Batches:
        """Open this rank's batches, without Spark. Options replace those given to `to_batches`."""
        if not self.path.is_dir():
            raise TileAssetsError(
                f"{self.path} is not there: it was deleted, or this machine does not share the "
                "folder. Call to_batches again, with a cache_dir that every rank can read."
            )
        return Batches(self.path, **{**self.options, **options})

    def delete(self) -> None:
        """Remove the files that `to_batches` wrote, and nothing else in `cache_dir`."""
        if not _FOLDER.fullmatch(self.path.name):
            raise TileAssetsError(f"{self.path} was not written by to_batches. Delete it yourself.")
        if self.path.exists():
            shutil.rmtree(self.path)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.delete()


def to_batches(df: "DataFrame", cache_dir: str | os.PathLike[str], **options: Any) -> CachedFrame:
    """Have the executors write `df` to a new folder in `cache_dir`. No row reaches the driver.

    The driver, the executors and the ranks must all have `cache_dir` at the same path. Options are
    those of `Batches`. Only the columns that they name are written, and with `group_by` each
    group's rows are brought together.
    """
    sql = import_extra("pyspark.sql", "spark")
    if not hasattr(df, "sparkSession"):
        raise TileAssetsError(
            f"to_batches needs a Spark DataFrame, and got a {type(df).__name__}. "
            "For data on one machine, write Parquet and use Batches."
        )
    known = list(inspect.signature(Batches).parameters)[1:]
    if unknown := [name for name in options if name not in known]:
        raise TileAssetsError(
            f"Batches has no option {unknown[0]!r}.{suggest(unknown[0], known)} "
            f"The options are {', '.join(known)}."
        )
    path = _local(cache_dir) / f"batches-{uuid.uuid4().hex}"
    written = sql.Observation()
    frame = _arranged(df, options).observe(written, sql.functions.count("*").alias("rows"))
    try:
        frame.write.options(**_WRITER_OPTIONS).parquet(f"file:{path}")
        rows = written.get["rows"]
        found = Catalog(path).rows if any(path.glob("*.parquet")) else 0
        if found != rows:
            raise TileAssetsError(
                f"The executors wrote {rows:,} rows, and the driver finds {found:,} in {path}. "
                "Choose a cache_dir on a file system that they share."
            )
    except BaseException:
        shutil.rmtree(path, ignore_errors=True)
        raise
    return CachedFrame(path, rows, options)


def _local(cache_dir: str | os.PathLike[str]) -> Path:
    text = re.sub(r"^file:(//)?(?=/)", "", os.path.expanduser(cache_dir))
    if re.match(r"\w+:/", text):
        raise TileAssetsError(f"cache_dir {text} is a URL. Mount it, and pass the mounted path.")
    folder = Path(text).absolute()
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise TileAssetsError(
            f"cache_dir {folder} cannot be made: {error.strerror}. Choose another folder."
        ) from error
    return folder


def _arranged(df: "DataFrame", options: Mapping[str, Any]) -> "DataFrame":
    columns, group_by = options.get("columns"), options.get("group_by")
    outputs = name_outputs(df.columns if columns is None else columns).values()
    names = [name for each in outputs for name in ([each] if isinstance(each, str) else each)]
    types = {field.name: field.dataType.simpleString() for field in df.schema}
    selected = []
    for name in dict.fromkeys(names if group_by is None else [*names, group_by]):
        structs = (n for n in types if name.startswith(f"{n}.") and "struct<" in types[n])
        name = name if name in types else next(structs, name)
        if name not in types:
            raise TileAssetsError(
                f"The frame has no column {name!r}.{suggest(name, types)} "
                f"Its columns are {format_list(types)}."
            )
        selected.append(_quoted(name))
    df = df.select(list(dict.fromkeys(selected)))
    if group_by is None:
        return df
    key = _quoted(group_by) if group_by in types else ".".join(map(_quoted, group_by.split(".")))
    return df.repartition(key).sortWithinPartitions(key)


def _quoted(name: str) -> str:
    return "`" + name.replace("`", "``") + "`"
