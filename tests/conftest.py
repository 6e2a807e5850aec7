import os

import pytest

from tests.building import refresh_all
from tests.needs import SAMPLE, real_files
from tile_assets._engines.processes import POOL

os.environ["DAGSTER_DISABLE_TELEMETRY"] = "1"
for name in [name for name in os.environ if name.startswith(("TILE_ASSETS_", "DAGSTER_HOME"))]:
    del os.environ[name]


@pytest.fixture(scope="session")
def sample_out(tmp_path_factory):
    """The tables of the committed sample. Tests only read them."""
    out = tmp_path_factory.mktemp("sample") / "tables"
    refresh_all(SAMPLE, out)
    return out


@pytest.fixture(autouse=True)
def no_lingering_workers():
    """A later test's patches would not reach them."""
    yield
    POOL.close()


@pytest.fixture
def source(tmp_path):
    return tmp_path / "source"


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def small_shards(monkeypatch):
    """Two files a shard, so that a handful of files make several."""
    monkeypatch.setattr("tile_assets._store.sharding.SHARD_FILES", 2)


@pytest.fixture(scope="session")
def real_out(tmp_path_factory):
    out = tmp_path_factory.mktemp("real") / "tables"
    refresh_all(real_files(), out)
    return out
