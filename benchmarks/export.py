"""The row export to TFRecord, beside TensorFlow's own writer.

python -m benchmarks.export --out TABLES

Each contender runs in a process of its own, timed from opening the training table to closing the
last shard. Memory is the peak resident size of that process and its workers,
 the interpreter and libraries included.
"""

import argparse
import importlib.util
import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from itertools import islice
from pathlib import Path

import numpy as np
from tabulate import tabulate

from benchmarks.measure import peak_bytes, training_files
from tile_assets import TileAssetsError, tfrecord
from tile_assets._src.read.output import open_snapshot, open_store
from tile_assets._src.storage.uri import resolve_uri

COLLECTION, SPLIT = "tile_xla", "train"
TENSORFLOW = "TensorFlow, `tf.train.Example` row by row"
TENSORFLOW_ROWS = 200_000
COMPARED_ROWS = 2_000

# Made after the imports, so that those are not timed. Returns the rows that it wrote.
Writer = Callable[[Path, Path], int]


def tensorflow_loop() -> Writer:
    import pyarrow.parquet as pq
    import tensorflow as tf

    train = tf.train

    def example(vector: list[float], label: float, file_id: str, config_id: int) -> bytes:
        features = {
            "features": train.Feature(float_list=train.FloatList(value=vector)),
            "label": train.Feature(float_list=train.FloatList(value=[label])),
            "file_id": train.Feature(bytes_list=train.BytesList(value=[file_id.encode()])),
            "config_id": train.Feature(int64_list=train.Int64List(value=[config_id])),
        }
        return bytes(train.Example(features=train.Features(feature=features)).SerializeToString())

    def write(out: Path, to: Path) -> int:
        files, names = training_files(out)
        batches = (batch for path in files for batch in pq.ParquetFile(path).iter_batches(4096))
        rows = (
            row
            for batch in batches
            for row in zip(
                np.column_stack([batch[name].to_numpy() for name in names]).tolist(),
                batch["label"].to_numpy(zero_copy_only=False).tolist(),
                batch["file_id"].to_pylist(),
                batch["config_id"].to_pylist(),
                strict=True,
            )
        )
        (to / COLLECTION).mkdir()
        count = 0
        with tf.io.TFRecordWriter(str(to / COLLECTION / f"{SPLIT}_00000.tfrecord")) as writer:
            for row in islice(rows, TENSORFLOW_ROWS):
                writer.write(example(*row))
                count += 1
        return count

    return write


def ours(workers: int | None = None, compression: str | None = None) -> Writer:
    from tile_assets._src.engines.local_engine import LocalEngine
    from tile_assets._src.tfrecord.exporter import export_split

    def write(out: Path, to: Path) -> int:
        return export_split(
            open_snapshot(out, None),
            COLLECTION,
            SPLIT,
            resolve_uri(to),
            records="rows",
            examples_per_file=100_000,
            compression=compression,
            replace=False,
            engine=LocalEngine(workers),
        ).records

    return write


CONTENDERS: dict[str, Callable[[], Writer]] = {
    TENSORFLOW: tensorflow_loop,
    "`export`": ours,
    "`export --workers 1`": partial(ours, workers=1),
    "`export --compression gzip`": partial(ours, compression="gzip"),
}


def run_here(name: str, out: str, to: str) -> dict[str, float]:
    write = CONTENDERS[name]()
    start = time.perf_counter()
    rows = write(Path(out), Path(to))
    return {
        "rows": rows,
        "speed": rows / (time.perf_counter() - start),
        "peak_bytes": peak_bytes(),
        "row_bytes": sum(path.stat().st_size for path in Path(to).rglob("*.tfrecord")) / rows,
    }


def run_apart(name: str, out: Path) -> tuple[dict[str, float], list[list[bytes]]]:
    """The measurements, and the values of the first records."""
    # Beside the tables, since the system's temporary folder may be held in memory.
    with tempfile.TemporaryDirectory(prefix="export-benchmark-", dir=out.parent) as to:
        command = ["-m", "benchmarks.export", "--out", out, "--contender", name, to]
        done = subprocess.run([sys.executable, *map(str, command)], capture_output=True, text=True)
        if done.returncode:
            raise SystemExit(f"{name} failed:\n{done.stderr}")
        values = [
            [r["file_id"][0], *(r[key].tobytes() for key in ("features", "label", "config_id"))]
            for r in islice(tfrecord.read(Path(to, COLLECTION, "*.tfrecord")), COMPARED_ROWS)
        ]
    return json.loads(done.stdout.splitlines()[-1]), values


def compare(out: Path, repeats: int) -> str:
    training_files(out)  # Fails early if it is not built.
    runs: dict[str, list[dict[str, float]]] = {name: [] for name in CONTENDERS}
    expected = None
    # In turns, so that a machine's drift falls on all alike.
    for name in list(CONTENDERS) * repeats:
        print(f"Running {name}", file=sys.stderr)
        result, values = run_apart(name, out)
        runs[name].append(result)
        if values != (expected := expected or values):
            raise SystemExit(f"{name} and TensorFlow wrote different values.")

    def median(name: str, key: str) -> float:
        return statistics.median(run[key] for run in runs[name])

    lines = [
        {
            "Writer": name,
            "Rows": f"{median(name, 'rows'):,.0f}",
            "Rows a second": f"{round(median(name, 'speed'), -2):,.0f}",
            "Times TensorFlow": f"{median(name, 'speed') / median(TENSORFLOW, 'speed'):.1f}",
            "Bytes a row": f"{median(name, 'row_bytes'):,.0f}",
            "Peak memory": f"{max(run['peak_bytes'] for run in runs[name]) / 1e6:,.0f} MB",
        }
        for name in runs
    ]
    return (
        f"The training table of {COLLECTION} {SPLIT} as TFRecord. TensorFlow stops after "
        f"{TENSORFLOW_ROWS:,} rows. Runs of each: {repeats}, with the median speed and the highest "
        f"peak.\n\n{tabulate(lines, 'keys', 'github', disable_numparse=True)}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--out", help="the built tables")
    parser.add_argument("--repeats", type=int, default=3, help="runs of each (default: 3)")
    parser.add_argument("--contender", nargs=2, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.repeats < 1:
        parser.error("--repeats must be at least 1")
    if importlib.util.find_spec("tensorflow") is None:
        parser.error("this needs TensorFlow: pip install '.[tensorflow]'")
    try:
        if arguments.contender:
            name, to = arguments.contender
            print(json.dumps(run_here(name, arguments.out, to)))
        else:
            print(compare(open_store(arguments.out).root, arguments.repeats))
    except TileAssetsError as error:
        raise SystemExit(str(error)) from None


if __name__ == "__main__":
    main()
