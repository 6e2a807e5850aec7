from typing import TYPE_CHECKING

import click

from tile_assets._src.cli import flags
from tile_assets._src.schema.collections import SPLITS

if TYPE_CHECKING:
    from tile_assets._src.snapshots.snapshot import Snapshot


@click.command()
@click.argument("predictions")
@flags.with_snapshot
@click.option(
    "--split", type=click.Choice(SPLITS), default="valid", show_default=True, help="The split."
)
@click.option("--collection", type=flags.COLLECTION, help="[default: what the ids say]")
@click.option(
    "--configs", metavar="FILE.json", help="Score only the configs that it lists for each graph."
)
@flags.as_json
def score(
    predictions: str,
    snapshot: "Snapshot",
    split: str,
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

    found = scores.score(
        predictions,
        split,
        collection,
        snapshot.root,
        configs=configs,
        snapshot=snapshot.number or None,
    )
    if as_json:
        about = {"split": split, "snapshot": snapshot.number, "synthetic": snapshot.is_synthetic}
        echo_json(about | {"collections": found._summaries(), "notes": list(found._notes)})
    else:
        echo(found)
