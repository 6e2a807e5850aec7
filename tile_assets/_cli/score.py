from typing import TYPE_CHECKING

import click

from tile_assets._cli import flags
from tile_assets._schema.collections import SPLITS

if TYPE_CHECKING:
    from tile_assets._store.snapshot import Snapshot


@click.command()
@click.argument("predictions")
@flags.with_snapshot
@click.option(
    "--split", type=click.Choice(SPLITS), default="valid", show_default=True, help="The split."
)
@click.option("--collection", type=flags.COLLECTION, help="[default: what the ids say]")
@flags.as_json
def score(
    predictions: str, snapshot: "Snapshot", split: str, collection: str | None, as_json: bool
) -> None:
    """Score a ranking.

    PREDICTIONS is a submission CSV, or a CSV or Parquet table of file_id, config_id and
    prediction, where lower is faster.
    """
    from tile_assets._cli.terminal import say, say_json, say_scores
    from tile_assets._errors import plural
    from tile_assets._files import absolute
    from tile_assets._scoring.predictions import read_predictions
    from tile_assets._scoring.scores import score_predictions

    rows = read_predictions(absolute(predictions), snapshot.collections)
    scores = score_predictions(snapshot, rows, split, collection)
    if as_json:
        about = {"split": split, "snapshot": snapshot.number, "synthetic": snapshot.is_synthetic}
        say_json(about | {"collections": scores})
        return
    for name, found in scores.items():
        title = f"{name} {split}{' (synthetic)' * snapshot.is_synthetic}"
        say_scores(title, {"overall": found["overall"], **found["by_program"]})
        say_scores("Worst graphs", {row.pop("file_id"): row for row in found["worst_graphs"]})
        if partial := found["partly_ranked_graphs"]:
            say(f"{plural(partial, 'graph')} partly ranked: top-K takes the configs listed.\n")
    say(f"Scored against snapshot {snapshot.number}.")
