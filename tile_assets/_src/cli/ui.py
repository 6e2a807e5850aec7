from typing import TYPE_CHECKING

import click

from tile_assets._src.cli import flags
from tile_assets._src.options import read_variables

if TYPE_CHECKING:
    from tile_assets._src.project import Project


@click.command()
@flags.with_project("source")
@click.option(
    "--port", type=click.IntRange(1, 65535), default=3000, show_default=True, help="The port."
)
@flags.verbose
def ui(project: "Project", port: int, verbose: bool) -> None:
    """Start Dagster's UI and daemon, on this machine only."""
    import json
    import os
    import socket
    import sys
    from pathlib import Path

    from tile_assets._src.build.formatting import settings_lines
    from tile_assets._src.build.pipeline import Pipeline
    from tile_assets._src.cli.terminal import echo, quiet
    from tile_assets._src.errors import TileAssetsError

    quiet(verbose)
    pipeline = Pipeline.open(options := read_variables(project))
    pipeline.require_safe_build()
    try:
        socket.create_server(("127.0.0.1", port)).close()
    except OSError as error:
        raise TileAssetsError(
            f"Port {port} cannot be used: {os.strerror(error.errno or 0)}. "
            "Choose another with --port."
        ) from None

    from tile_assets._src.dagster.code_location import UI_FLAGS, own_location
    from tile_assets._src.dagster.events import idle_upstreams
    from tile_assets._src.dagster.instance import instance_home, open_instance
    from tile_assets._src.dagster.naming import Names
    from tile_assets._src.schema.collections import OFFICIAL, in_order

    own_location(project, os.environ)  # Fails on bad settings.
    pipeline.save_settings()
    os.environ["DAGSTER_DISABLE_TELEMETRY"] = "1"
    with open_instance(pipeline.store, echo) as instance:
        # The sensor would report these too, but perhaps after the first click.
        collections = options.collections or in_order(
            *OFFICIAL, *pipeline.collections(pipeline.store.latest())
        )
        for event in idle_upstreams(
            instance, Names(), pipeline, pipeline.store.latest(), collections
        ):
            instance.report_runless_asset_event(event)
    # The UI uses the output's saved source, so that it follows a later `build --source`.
    os.environ.pop("TILE_ASSETS_SOURCE", None)
    os.environ["TILE_ASSETS_OUT"] = str(pipeline.store.root)
    os.environ["DAGSTER_HOME"] = str(instance_home(pipeline.store))
    if name := click.get_current_context().params["project"] or os.environ.get(
        "TILE_ASSETS_PROJECT"
    ):
        os.environ["TILE_ASSETS_PROJECT"] = name
        places = {"source": options.source, "out": pipeline.store.root}
        os.environ[UI_FLAGS] = json.dumps({key: str(path) for key, path in places.items() if path})
    log = Path(os.environ["DAGSTER_HOME"], f"ui-{port}.log")
    echo("\n".join(settings_lines(pipeline)))
    echo(f"History:  {os.environ['DAGSTER_HOME']}")
    echo("" if verbose else f"Log:      {log}")
    echo(f"Dagster is starting at http://127.0.0.1:{port}. Ctrl-C stops it.")
    sys.stdout.flush()
    if not verbose:  # Every run would print its debug log here.
        with log.open("w") as file:
            os.dup2(file.fileno(), 1)
            os.dup2(file.fileno(), 2)
    command = [sys.executable, "-m", "dagster", "dev", "-m", "tile_assets.definitions"]
    command += ["--host", "127.0.0.1", "--port", str(port)]
    os.execv(sys.executable, [*command, "--log-level", "info" if verbose else "warning"])
