import json

import click

from tile_assets._cli import options
from tile_assets._schema.collections import COLLECTIONS, SPLITS


@click.command()
@click.argument("predictions")
@options.out
@click.option(
    "--split", type=click.Choice(SPLITS), default="valid", show_default=True, help="The split."
)
@click.option(
    "--collection", type=click.Choice(list(COLLECTIONS)), help="[default: what the ids say]"
)
@options.as_json
def score(
    predictions: str, out: str | None, split: str, collection: str | None, as_json: bool
) -> None:
    """Score a ranking.

    PREDICTIONS is a submission CSV, or a CSV or Parquet table of file_id, config_id and
    prediction, where lower is faster.
    """
    from tile_assets._cli.terminal import say, say_scores
    from tile_assets._errors import plural
    from tile_assets._scoring.predictions import read_predictions
    from tile_assets._scoring.scores import score_predictions
    from tile_assets._sources.discovery import absolute
    from tile_assets._store.output import Output

    output = Output.at(out)
    scores = score_predictions(output, read_predictions(absolute(predictions)), split, collection)
    if as_json:
        report = {"split": split, "synthetic": output.is_synthetic, "collections": scores}
        click.echo(json.dumps(report, indent=2))
        return
    for name, found in scores.items():
        title = f"{name} {split}{' (synthetic)' * output.is_synthetic}"
        say_scores(title, {"overall": found["overall"], **found["by_program"]})
        say_scores("Worst graphs", {row.pop("file_id"): row for row in found["worst_graphs"]})
        if partial := found["partly_ranked_graphs"]:
            say(f"{plural(partial, 'graph')} partly ranked: top-K takes the configs listed.\n")
