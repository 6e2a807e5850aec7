"""What `train` and `submit` share: running assets of the `model` group."""

from collections.abc import Sequence

from tile_assets._cli.terminal import Terminal
from tile_assets._orchestration.instance import open_instance
from tile_assets._orchestration.launch import launch
from tile_assets._orchestration.model_assets import model_assets, submission_asset
from tile_assets._orchestration.resources import WarehouseResource
from tile_assets._schema.collections import COLLECTIONS
from tile_assets._store.output import Output


def run_model_assets(
    output: Output, names: Sequence[str], submit_to: str | None, verbose: bool
) -> None:
    terminal, collections = Terminal(), [COLLECTIONS[name] for name in names]
    assets = [asset for collection in collections for asset in model_assets(collection, terminal)]
    config = {}
    if submit_to:
        assets.append(submission_asset(collections, terminal))
        config["submission"] = {"config": {"to": submit_to}}
    resources = {"warehouse": WarehouseResource(out=str(output.root))}
    with open_instance(output) as instance:
        terminal.require_success(launch(instance, assets, resources, {}, config, verbose=verbose))
