from typing import TYPE_CHECKING

import click

from tile_assets._cli import flags

if TYPE_CHECKING:
    from tile_assets._store.snapshot import Snapshot


@click.command()
@flags.with_snapshot
@flags.collections
@flags.verbose
def train(snapshot: "Snapshot", collections: tuple[str, ...], verbose: bool) -> None:
    """Train a baseline ranker, and score it on valid."""
    from tile_assets._baseline.model import Baseline, trainable
    from tile_assets._cli.terminal import hush, say, say_scores
    from tile_assets._errors import TileAssetsError, import_extra
    from tile_assets._schema.collections import TILE_XLA
    from tile_assets._store.store import Store

    hush(verbose)
    names = list(dict.fromkeys(collections)) or trainable(snapshot) or [TILE_XLA]
    for name in names:
        snapshot.table(name, "training", "train")
        if name not in trainable(snapshot):
            raise TileAssetsError(
                f"{name} has no labels in train to learn from, or its build is unfinished. "
                "Run `tile-assets build` on files with real runtimes."
            )
    import_extra("lightgbm", "model")
    from tile_assets._dagster.launch import run_models

    run_models(snapshot, names, None, verbose)
    for name in names:
        if scores := Baseline(snapshot, name).scores():
            title = f"{name} valid{' (synthetic)' * snapshot.is_synthetic}"
            say_scores(title, {ranking: found["overall"] for ranking, found in scores.items()})
        else:
            say(f"{name} has no labels in valid to score against.\n")
    is_kept = Store(snapshot.disk).is_writable
    where = (
        f"are in {snapshot.disk.path('models')}"
        if is_kept
        else "cannot be kept in a read-only output"
    )
    say(f"Models and predictions of snapshot {snapshot.number} {where}.")
