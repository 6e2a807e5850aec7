import warnings

from click.testing import CliRunner

from tile_assets._src.cli.main import main


def invoke(*arguments, code=0):
    """Run a command in this process, and return all that it printed."""
    with warnings.catch_warnings():  # Commands turn them off.
        result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == code, result.output
    return result.output
