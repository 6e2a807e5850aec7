from typing import TYPE_CHECKING

import click

from tile_assets._src.cli import flags

if TYPE_CHECKING:
    from tile_assets._src.snapshots.snapshot import Snapshot


@click.command()
@click.argument("predictions")
@flags.with_snapshot
@flags.scored_configs
@flags.as_json
def score(
    predictions: str,
    snapshot: "Snapshot",
    splits: tuple[str, ...],
    collection: str | None,
    configs: str | None,
    as_json: bool,
) -> None:
    """Score a ranking.

    PREDICTIONS is a submission CSV, or a CSV or Parquet table of file_id, config_id and
    prediction, where lower is faster.
    """
    from tile_assets._src.cli.terminal import echo, echo_json
    from tile_assets._src.evaluation import scores
    from tile_assets._src.read.selection import named_splits

    found = scores.score(
        predictions,
        splits,
        collection,
        snapshot.root,
        configs=configs,
        snapshot=snapshot.number or None,
    )
    if as_json:
        about = {
            "split": ",".join(named_splits(splits)),
            "snapshot": snapshot.number,
            "synthetic": snapshot.is_synthetic,
        }
        echo_json(about | {"collections": found._summaries(), "notes": list(found._notes)})
    else:
        echo(found)
