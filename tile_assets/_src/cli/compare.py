from pathlib import PurePath
from typing import TYPE_CHECKING

import click

from tile_assets._src.cli import flags

if TYPE_CHECKING:
    from tile_assets._src.snapshots.snapshot import Snapshot


@click.command()
@click.argument("predictions", nargs=-1, required=True)
@flags.with_snapshot
@flags.scored_configs
@click.option(
    "--metric", metavar="NAME", help="The score. [default: top_1_slowdown or kendall_tau]"
)
@click.option("--to", metavar="FILE", help="Also write an HTML page, with plots.")
@flags.as_json
def compare(
    predictions: tuple[str, ...],
    snapshot: "Snapshot",
    split: str,
    collection: str | None,
    configs: str | None,
    metric: str | None,
    to: str | None,
    as_json: bool,
) -> None:
    """Compare models, with 95% intervals.

    Each of PREDICTIONS is a file that `score` takes. The first is the reference.
    """
    from tile_assets._src.cli.terminal import echo, echo_json, echo_note
    from tile_assets._src.evaluation import comparison
    from tile_assets._src.storage.uri import resolve_uri

    paths = [resolve_uri(each).resolve() for each in predictions]
    if len(set(paths)) < len(paths):
        raise click.UsageError("A file is named twice. Give each model's predictions once.")
    if to and resolve_uri(to).resolve() in paths:
        raise click.UsageError(f"{to} holds predictions. Give --to another file.")
    stems = [PurePath(each).stem for each in predictions]
    names = stems if len(set(stems)) == len(stems) else predictions
    found = comparison.compare(
        dict(zip(names, predictions, strict=True)),
        split,
        collection,
        snapshot.root,
        configs=configs,
        metric=metric,
        snapshot=snapshot.number or None,
    )
    if as_json:
        about = {name: getattr(found, name) for name in ("metric", "programs", "snapshot", "notes")}
        echo_json(about | {"models": found.table.to_dicts()})
    else:
        echo(found)
    if to:
        found.save(to)
        echo_note(f"Wrote {to}.")
