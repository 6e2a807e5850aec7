from click.testing import CliRunner

from tile_assets._cli.main import main


def invoke(*arguments, code=0):
    """Run a command in this process. Those that start a Dagster run need `building.run`."""
    result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == code, result.output
    return result.output
