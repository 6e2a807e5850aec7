"""Opening one Parquet file, local or in a bucket, and reading its columns in chunks."""

import os
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from tile_assets._src.errors import TileAssetsError
from tile_assets._src.loaders.rows.casting import indices
from tile_assets._src.loaders.rows.fields import Field
from tile_assets._src.loaders.rows.footers import Section
from tile_assets._src.loaders.rows.remote import RemoteFile, changed
from tile_assets._src.snapshots.stored_file import StoredFile
from tile_assets._src.storage.uri import StoragePath
from tile_assets._src.utils.numbers import Ints

Chunks = Generator[tuple[int, list[pa.Array]], None, None]

_READ_BUFFER = 32 * 1024


@dataclass(frozen=True, eq=False)
class File:
    """A Parquet file, or the row groups of one section of its footer."""

    path: StoragePath
    section: Section | None
    stamp: tuple[int, object]
    """Its size and version when the footer was read."""
    row_groups: tuple[int, ...]
    fields: dict[str, Field]
    keys: dict[str, str | int | None]
    """The columns that `key=value` folders add."""
    footer_bytes: int
    stored: StoredFile | None
    """Set for a file of a snapshot, which goes by its hash and not by its stamp."""
    int96_unit: str

    @contextmanager
    def open(
        self, footer: pq.FileMetaData | None = None, copy: RemoteFile | None = None
    ) -> Iterator["OpenFile"]:
        with open_parquet(
            self.check_unchanged(), footer or self.section, self.int96_unit, copy
        ) as opened:
            yield OpenFile(self, *opened)

    def check_unchanged(self) -> StoragePath:
        """Raise if a local file has changed. For an object, each request checks its ETag."""
        if self.stored:
            return self.stored.verified()
        if not self.path.is_remote and not (
            self.path.exists() and stamp_of(self.path) == self.stamp
        ):
            raise changed(self.path)
        return self.path


@dataclass(frozen=True)
class OpenFile:
    file: File
    parquet: pq.ParquetReader
    descriptor: int
    copy: RemoteFile | None

    def fetch(self, row_group: int, names: Iterable[str]) -> None:
        if self.copy:
            fields = [self.file.fields[name] for name in names if name in self.file.fields]
            leaves = [leaf for field in fields for leaf in field.leaves]
            self.copy.fill_columns(self.parquet.metadata.row_group(row_group), leaves)

    def chunks(self, row_group: int, names: Sequence[str], rows: int) -> Chunks:
        """Yield the columns of a row group, `rows` at a time, each time with the row count."""
        for batch in self._stored(row_group, names, rows):
            yield batch.num_rows, self._columns(batch, names)

    def gathered(self, row_group: int, names: Sequence[str], rows: int, wanted: Ints) -> Chunks:
        """Return a few ascending rows as one chunk, so that no others need converting."""
        found, start = [], 0
        for batch in self._stored(row_group, names, rows):
            own = wanted[(wanted >= start) & (wanted < start + batch.num_rows)] - start
            found.append(batch.take(indices(own)))
            if (start := start + batch.num_rows) > wanted[-1]:
                yield len(wanted), self._columns(pa.concat_batches(found), names)
                return

    def _stored(self, row_group: int, names: Sequence[str], rows: int) -> Iterator[pa.RecordBatch]:
        self.fetch(row_group, names)
        fields = self.file.fields
        # By number, since PyArrow takes a dot in a name for a path into a struct.
        stored = [name for name in dict.fromkeys(names) if name in fields]
        if leaves := [leaf for name in stored for leaf in fields[name].leaves]:
            yield from self.parquet.iter_batches(
                rows, [row_group], column_indices=leaves, use_threads=False
            )
            return
        total = self.file.row_groups[row_group]
        for start in range(0, total, rows):
            yield pa.RecordBatch.from_arrays([pa.nulls(min(rows, total - start))], [""])

    def _columns(self, batch: pa.RecordBatch, names: Sequence[str]) -> list[pa.Array]:
        fields, keys = self.file.fields, self.file.keys
        return [
            fields[name].take(batch) if name in fields else pa.repeat(keys[name], batch.num_rows)
            for name in names
        ]


@contextmanager
def on_disk(
    path: StoragePath, copy: RemoteFile | None = None
) -> Iterator[tuple[Path, RemoteFile | None]]:
    copy = copy or RemoteFile.open(path)
    if copy is None:
        yield path.local_copy(), None
    else:
        with closing(copy):
            yield copy.path, copy


@contextmanager
def open_parquet(
    path: StoragePath,
    footer: pq.FileMetaData | Section | None,
    int96_unit: str,
    copy: RemoteFile | None = None,
) -> Iterator[tuple[pq.ParquetReader, int, RemoteFile | None]]:
    with (
        explained(path),
        on_disk(path, copy) as (local, copy),
        pa.OSFile(os.fspath(local)) as source,
        open(local, "rb", buffering=0) as raw,  # An OSFile has no descriptor in older PyArrow.
    ):
        if isinstance(footer, Section):
            footer = footer.parse(raw.fileno())
        # A ParquetFile would also index every column by name, each time that it is opened.
        parquet = pq.ParquetReader()
        # With any other settings, PyArrow holds whole column chunks.
        parquet.open(
            source,
            metadata=footer,
            pre_buffer=False,
            buffer_size=_READ_BUFFER,
            coerce_int96_timestamp_unit=int96_unit,
            page_checksum_verification=True,
            arrow_extensions_enabled=True,
        )
        yield parquet, raw.fileno(), copy


@contextmanager
def explained(path: StoragePath) -> Iterator[None]:
    try:
        yield
    except (OSError, pa.ArrowInvalid, pa.ArrowNotImplementedError) as error:
        if "decryption" in str(error).lower():
            raise TileAssetsError(
                f"{path} is encrypted. Decrypt it with its keys, or leave it out."
            ) from error
        raise TileAssetsError(
            f"{path} cannot be read as Parquet: {str(error).strip().rstrip('.')}. "
            "Replace the file, or leave it out."
        ) from error


def stamp_of(path: StoragePath) -> tuple[int, object]:
    status = path.status()
    return status.size, status.version
