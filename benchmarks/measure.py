"""Time and memory of whole processes."""

import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil
from tabulate import tabulate


@dataclass(frozen=True)
class Cost:
    seconds: float
    peak: float
    """The most that the process and all its descendants had resident at once, in MB."""
    shared_peak: float = 0
    """The same, with each shared page counted once (PSS)."""


def measure(*arguments: object, is_pss_wanted: bool = False, **environment: object) -> Cost:
    """Run Python with these arguments."""
    inherited = {
        k: v for k, v in os.environ.items() if not k.startswith(("TILE_ASSETS", "DAGSTER"))
    }
    settings = (
        inherited | {"DAGSTER_DISABLE_TELEMETRY": "1"} | {k: str(v) for k, v in environment.items()}
    )
    with tempfile.TemporaryFile("w+") as log:
        start, peak, family, ticks = time.perf_counter(), 0, [], 0
        shared_peak = 0
        process = psutil.Popen(
            [sys.executable, *map(str, arguments)],
            env=settings,
            stdout=log,
            stderr=subprocess.STDOUT,
        )
        while process.poll() is None:
            with suppress(psutil.Error):
                if ticks % 10 == 0:  # Finding descendants costs far more than sizing them.
                    family = [process, *process.children(recursive=True)]
                    if is_pss_wanted:
                        shared_peak = max(
                            shared_peak, sum(p.memory_full_info().pss for p in family)
                        )
                peak = max(peak, sum(map(_resident, family)))
            ticks += 1
            time.sleep(0.02)
        seconds = time.perf_counter() - start
        if process.returncode:
            log.seek(0)
            raise SystemExit(f"{arguments} failed:\n{log.read()[-3000:]}")
    shown = " ".join(str(each) for each in arguments if "\n" not in str(each))  # No scripts.
    print(f"{seconds:7.1f} s {peak / 1e6:6.0f} MB  {shown}", file=sys.stderr)
    return Cost(seconds, peak / 1e6, shared_peak / 1e6)


def _resident(process: psutil.Process) -> int:
    try:
        return process.memory_info().rss
    except psutil.Error:
        return 0


def cli(*arguments: object, **options: Any) -> Cost:
    return measure("-m", "tile_assets", *arguments, **options)


def typical(costs: Sequence[Cost]) -> Cost:
    """The median time and the highest peak."""
    seconds = statistics.median(cost.seconds for cost in costs)
    return Cost(seconds, max(c.peak for c in costs), max(c.shared_peak for c in costs))


def peak_bytes() -> int:
    """This process's peak, plus that of each worker that it has."""
    if not Path("/proc/self/status").exists():
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    # Linux's ru_maxrss starts from the parent's size.
    family = [os.getpid(), *(child.pid for child in psutil.Process().children())]
    statuses = [Path(f"/proc/{pid}/status").read_text() for pid in family]
    return sum(int(status.split("VmHWM:")[1].split()[0]) * 1024 for status in statuses)


def megabytes(paths: Iterable[Path]) -> float:
    return sum(path.stat().st_size for path in paths) / 1e6


def markdown(headers: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    return tabulate(rows, headers, "github", disable_numparse=True)


def training_files(out: Path | str | None) -> tuple[list[str], list[str]]:
    """The plain files of tile's train split, and the names of their features."""
    from tile_assets import Batches, Project

    features = list(Batches.from_table(out=out).columns["x"])
    folder = Path(Project(out=out).status()["out"], "tile_xla/training/split=train")
    return sorted(map(str, folder.glob("*.parquet"))), features
