"""The entry point: finds the command, and turns our errors into messages."""

import errno
import keyword
import os
import sys
from importlib import import_module

import click

from tile_assets._src.errors import Option, TileAssetsError, printable, render_message
from tile_assets._src.utils.garbage_collector import collect_garbage_rarely
from tile_assets._src.version import __version__

# Each is the function of that name, in the module of that name unless another is given.
_COMMANDS = {
    **dict.fromkeys(("sample", "download")),
    "import": "importing",
    **dict.fromkeys(("build", "status", "peek", "show", "report")),
    **dict.fromkeys(("history", "tag", "diff", "gc"), "snapshots"),
    **dict.fromkeys(("ui", "sync", "inspect", "export", "train", "submit", "score", "compare")),
}


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMANDS:
            return None
        module = import_module(f"{__package__}.{_COMMANDS[cmd_name] or cmd_name}")
        command: click.Command = getattr(module, cmd_name + "_" * keyword.iskeyword(cmd_name))
        return command

    def invoke(self, ctx: click.Context) -> object:
        try:
            return super().invoke(ctx)
        except TileAssetsError as error:
            raise click.ClickException(printable(render_message(error, Option.as_flag))) from None
        except OSError as error:
            if error.errno == errno.EPIPE:
                raise
            raise click.ClickException(f"{error}. Fix that and run the command again.") from None
        except KeyboardInterrupt:
            click.echo("\nInterrupted. Run the command again to finish.", err=True)
            sys.stdout.flush()
            # Everything we write survives a kill, so there is no reason to wait for workers.
            os._exit(130)


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="tile-assets")
def main() -> None:
    """Turn TpuGraphs npz files into Parquet tables that are ready for training."""


def run() -> None:
    """Run the command in a process of its own."""
    collect_garbage_rarely()
    main(prog_name="tile-assets")
