"""Small Parquet files, and what a loader makes of them."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq


def write(path, columns, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file:
        pq.write_table(pa.table(columns), file, **options)
    return path


def write_ids(folder, files, group_sizes=None):
    """`files` lists each file's row-group sizes. `id` counts the rows, and `twice` is twice it."""
    total = sum(map(sum, files))
    ids = np.arange(total)
    keys = ids if group_sizes is None else np.repeat(np.arange(len(group_sizes)), group_sizes)
    origins = np.repeat(np.arange(len(files)), [sum(sizes) for sizes in files])
    names = pa.array([f"g{key}" for key in keys], pa.string())
    table = pa.table({"id": ids, "twice": 2.0 * ids, "key": names, "file": origins})
    folder.mkdir(parents=True, exist_ok=True)
    start = 0
    for number, sizes in enumerate(files):
        with pq.ParquetWriter(folder / f"part-{number}.parquet", table.schema) as writer:
            for size in sizes:
                writer.write_table(table.slice(start, size))
                start += size
    return folder


def ids(batches):
    return [batch["id"].tolist() for batch in batches]


def joined(batches, name):
    return np.concatenate([batch[name] for batch in batches])


def flat(lists):
    return [item for each in lists for item in each]
