import os

import pytest

from tests.building import refresh_all
from tests.needs import SAMPLE

os.environ["DAGSTER_DISABLE_TELEMETRY"] = "1"
for name in [name for name in os.environ if name.startswith(("TILE_ASSETS_", "DAGSTER_HOME"))]:
    del os.environ[name]


@pytest.fixture(scope="session")
def sample_out(tmp_path_factory):
    """The tables of the committed sample. Tests only read them."""
    out = tmp_path_factory.mktemp("sample") / "tables"
    refresh_all(SAMPLE, out)
    return out
