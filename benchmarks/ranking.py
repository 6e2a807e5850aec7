"""How well the baseline orders configs that it has not seen, of a program that it has.

A labelled layout file's distinct configs are split at random into a train file and a valid one, so
that no config is on both sides. Both are then built and trained on with the defaults.
"""

import re
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from benchmarks.building import fresh
from benchmarks.measure import markdown

COLLECTION = "layout_xla_default"
_EXAMPLE = Path(__file__).parent.parent / "examples/gnn.py"
_VALID_SHARE, _DEALS = 0.2, 3


def split_configs(path: Path, source: Path, seed: int) -> int:
    """Returns the number of distinct configs. Of identical ones, the first stands for all."""
    with np.load(path) as file:
        arrays = dict(file)
    layouts = arrays["node_config_feat"].astype(np.int8)
    first = {config.tobytes(): at for at, config in reversed(list(enumerate(layouts)))}
    ids = np.random.default_rng(seed).permutation(sorted(first.values()))
    parts = np.split(ids, [int(len(ids) * _VALID_SHARE)])
    for split, chosen in zip(("valid", "train"), parts, strict=True):
        (folder := source / "layout/xla/default" / split).mkdir(parents=True)
        own = {name: arrays[name][chosen] for name in ("node_config_feat", "config_runtime")}
        np.savez(folder / f"{path.stem}_{split}.npz", **arrays | own)
    return len(ids)


def taus(out: Path) -> tuple[float, float]:
    """The baseline's, and that of the same ranker on `training`'s seven features alone."""
    import tile_assets as ta

    model = ta.baseline.train(COLLECTION, out)
    seven = ta.feature_names(collection=COLLECTION, out=out)[:7]
    allowed = [float(name in seven) for name in model.booster.feature_name()]
    plain = ta.baseline.train(COLLECTION, out, params={"feature_contri": allowed})
    return tuple(ta.score(m.predict(), out=out).overall["kendall_tau"] for m in (model, plain))


def example_tau(out: Path) -> float:
    """With one graph, an epoch is one step."""
    command = [
        sys.executable,
        _EXAMPLE,
        "--collection",
        COLLECTION,
        "--out",
        out,
        "--epochs",
        "1000",
    ]
    return float(re.findall(r"overall +1 +(\S+)", subprocess.check_output(command, text=True))[0])


def compare(files: Sequence[Path], work: Path) -> str:
    from tile_assets import Project
    from tile_assets.features import choice_costs, node_costs

    rows = []
    for path in files:
        found = []
        for seed in range(_DEALS):
            distinct = split_configs(path, source := fresh(work / "split"), seed)
            Project(source, out := fresh(work / "ranked")).build()
            found.append([*taus(out), example_tau(out)])
            for features in ([node_costs], [node_costs, choice_costs]):
                Project(source, out, features=features).build()
                found[-1].append(example_tau(out))
        cells = (f"{np.mean(t):.2f} ({min(t):.2f} to {max(t):.2f})" for t in np.transpose(found))
        rows.append((path.stem, f"{distinct:,}", *cells))
    rankers = (
        "The baseline",
        "Without the costs",
        "`examples/gnn.py`",
        "With `node_costs`",
        "With both",
    )
    return markdown(("File", "Distinct configs", *rankers), rows)
