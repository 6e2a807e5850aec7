"""Float32 batches from the training table: `Batches` at three budgets, beside its peers.

python -m benchmarks.loading --out TABLES

Each contender runs one whole epoch in a process of its own, timed from opening the files to the
last batch. Memory is that process's peak resident size, the interpreter and libraries included.
"""

import argparse
import importlib.util
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from benchmarks.measure import peak_bytes

BATCH_SIZE = 1024
BUDGETS = ("64MB", "256MB", "1GB")
PYARROW = "PyArrow `iter_batches` and `np.column_stack`, unshuffled"
HUGGING_FACE = "Hugging Face `datasets`, streaming, shuffle buffer of 10,000"

# Made after the imports, so that those are not timed.
Epoch = Callable[[list[str], list[str]], Iterator[tuple[Any, Any]]]


def pyarrow_loop() -> Epoch:
    import pyarrow as pa
    import pyarrow.parquet as pq

    pa.array([0]).to_numpy()  # imports pandas, where that is installed

    def epoch(files: list[str], features: list[str]) -> Iterator[tuple[Any, Any]]:
        for path in files:
            with pq.ParquetFile(path, pre_buffer=False, buffer_size=1 << 16) as file:
                for batch in file.iter_batches(BATCH_SIZE, columns=[*features, "label"]):
                    *x, y = (column.to_numpy(zero_copy_only=False) for column in batch.columns)
                    yield np.column_stack(x).astype(np.float32), y.astype(np.float32)

    return epoch


def hugging_face() -> Epoch:
    import datasets

    def epoch(files: list[str], features: list[str]) -> Iterator[tuple[Any, Any]]:
        stream = datasets.IterableDataset.from_parquet(files, columns=[*features, "label"])
        # Its Arrow format is the quickest way to NumPy columns.
        shuffled = stream.shuffle(seed=0, buffer_size=10_000).with_format("arrow")
        for table in shuffled.iter(BATCH_SIZE):
            x = np.column_stack([table[name].to_numpy() for name in features])
            yield x.astype(np.float32), table["label"].to_numpy().astype(np.float32)

    return epoch


def ours(memory: str) -> Epoch:
    from tile_assets import Batches

    def epoch(files: list[str], features: list[str]) -> Iterator[tuple[Any, Any]]:
        columns: dict[str, Any] = {"x": features, "y": "label"}
        for batch in Batches(
            files, BATCH_SIZE, columns, dtype="float32", memory=memory, rank=0, world_size=1
        ):
            yield batch["x"], batch["y"]

    return epoch


CONTENDERS: dict[str, Callable[[], Epoch]] = {
    PYARROW: pyarrow_loop,
    HUGGING_FACE: hugging_face,
    **{f'`Batches(memory="{memory}")`, shuffled': partial(ours, memory) for memory in BUDGETS},
}


def run_here(name: str, files: list[str], features: list[str]) -> dict[str, float]:
    epoch = CONTENDERS[name]()
    rows, labels, feature_sum = 0, 0.0, 0.0
    start, cpu_start = time.perf_counter(), time.process_time()
    for x, y in epoch(files, features):
        if x.dtype != np.float32 or x.shape != (len(y), len(features)):
            raise SystemExit(f"{name} gave a batch of {x.dtype} and the shape {x.shape}.")
        rows += len(x)
        labels += float(np.nansum(y, dtype=np.float64))
        feature_sum += float(x[:, -1].sum(dtype=np.float64))
    return {
        "seconds": time.perf_counter() - start,
        "cpu_seconds": time.process_time() - cpu_start,
        "peak_bytes": peak_bytes(),
        "rows": rows,
        "labels": labels,
        "features": feature_sum,
    }


def run_apart(name: str, files: list[str], features: list[str]) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as cache:
        offline = {"HF_HOME": cache, "HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1"}
        done = subprocess.run(
            [sys.executable, "-m", "benchmarks.loading", "--contender"],
            input=json.dumps([name, files, features]),
            stdout=subprocess.PIPE,
            text=True,
            check=True,
            env=os.environ | offline | {"HF_HUB_DISABLE_TELEMETRY": "1"},
        )
    result: dict[str, float] = json.loads(done.stdout.splitlines()[-1])
    return result


def compare(out: str | None, repeats: int) -> str:
    from tabulate import tabulate

    from benchmarks.measure import training_files

    files, features = training_files(out)
    runs: dict[str, list[dict[str, float]]] = {name: [] for name in CONTENDERS}
    # In turns, so that a machine's drift falls on all alike.
    for _ in range(repeats):
        for name in CONTENDERS:
            print(f"Running {name}", file=sys.stderr)
            runs[name].append(result := run_apart(name, files, features))
            for key in ("rows", "labels", "features"):
                if not np.isclose(result[key], runs[PYARROW][0][key], rtol=1e-9, atol=0):
                    raise SystemExit(f"{name} and the PyArrow loop disagree on the {key}.")
    rows = runs[PYARROW][0]["rows"]
    speeds = {name: rows / statistics.median(run["seconds"] for run in runs[name]) for name in runs}
    lines = [
        (
            name,
            f"{round(speed, -3):,.0f}",
            f"{speed / speeds[PYARROW]:.2f}",
            f"{speed / speeds[HUGGING_FACE]:.2f}",
            f"{statistics.median(run['cpu_seconds'] for run in runs[name]):.1f}",
            f"{max(run['peak_bytes'] for run in runs[name]) / 1e6:,.0f} MB",
        )
        for name, speed in speeds.items()
    ]
    headers = ("Loader", "Rows a second", "Times PyArrow", "Times Hugging Face")
    table = tabulate(
        lines, (*headers, "CPU seconds", "Peak memory"), "github", disable_numparse=True
    )
    return (
        f"{rows:,.0f} rows of {len(features)} features in {len(files)} files, as float32 batches "
        f"of {BATCH_SIZE:,}. Runs of each: {repeats}, with the median time and the highest peak."
        f"\n\n{table}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--out", help="the built tables")
    parser.add_argument("--repeats", type=int, default=3, help="runs of each (default: 3)")
    parser.add_argument("--contender", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.contender:
        print(json.dumps(run_here(*json.load(sys.stdin))))
        return
    if arguments.repeats < 1:
        parser.error("--repeats must be at least 1")
    if importlib.util.find_spec("datasets") is None:
        parser.error("this needs Hugging Face datasets: pip install '.[bench]'")
    from tile_assets import TileAssetsError

    try:
        print(compare(arguments.out, arguments.repeats))
    except TileAssetsError as error:
        raise SystemExit(str(error)) from None


if __name__ == "__main__":
    main()
