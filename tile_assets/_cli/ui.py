import click

from tile_assets._cli import options


@click.command()
@options.source
@options.out
@click.option(
    "--port", type=click.IntRange(1, 65535), default=3000, show_default=True, help="The port."
)
@options.verbose
def ui(source: str | None, out: str | None, port: int, verbose: bool) -> None:
    """Start Dagster's UI and daemon, on this machine only."""
    import os
    import socket
    import sys

    from tile_assets._cli.summary import say_settings
    from tile_assets._cli.terminal import hush, say
    from tile_assets._errors import TileAssetsError
    from tile_assets._pipeline.warehouse import Warehouse

    hush(verbose)
    warehouse = Warehouse.open(source, out)
    warehouse.require_source([], [])
    try:
        socket.create_server(("127.0.0.1", port)).close()
    except OSError as error:
        raise TileAssetsError(
            f"Port {port} cannot be used: {os.strerror(error.errno or 0)}. "
            "Choose another with --port."
        ) from None

    from tile_assets._orchestration.automation import Automation
    from tile_assets._orchestration.definitions import build_definitions
    from tile_assets._orchestration.instance import instance_home, open_instance

    build_definitions(automation=Automation.from_environment(os.environ))  # Fails on bad settings.
    warehouse.remember()
    open_instance(warehouse.output).dispose()
    # The source goes by the output's memory, so that a later `build --source` is not undone.
    os.environ.pop("TILE_ASSETS_SOURCE", None)
    os.environ["TILE_ASSETS_OUT"] = str(warehouse.output.root)
    os.environ["DAGSTER_HOME"] = str(instance_home(warehouse.output))
    log = warehouse.output.state / f"ui-{port}.log"
    say_settings(warehouse)
    say("" if verbose else f"Log:      {log}")
    say(f"Dagster is starting at http://127.0.0.1:{port}. Ctrl-C stops it.")
    sys.stdout.flush()
    if not verbose:  # Every run would print its debug log here.
        with log.open("w") as file:
            os.dup2(file.fileno(), 1)
            os.dup2(file.fileno(), 2)
    command = [sys.executable, "-m", "dagster", "dev", "-m", "tile_assets.definitions"]
    command += ["--host", "127.0.0.1", "--port", str(port)]
    os.execv(sys.executable, [*command, "--log-level", "info" if verbose else "warning"])
