import os
import uuid
from collections import defaultdict

import pytest
from obstore.store import MemoryStore

from tests import needs
from tests.bucket_server import serving
from tests.building import build
from tests.needs import SAMPLE, real_files
from tile_assets._src.storage.uri import resolve_uri

_NOT_INHERITED = ("TILE_ASSETS_", "DAGSTER_HOME", "AWS_", "GOOGLE_", "AZURE_")

os.environ["DAGSTER_DISABLE_TELEMETRY"] = "1"
# These JVMs end before optimised code would pay for its compiling.
os.environ["JAVA_TOOL_OPTIONS"] = "-XX:TieredStopAtLevel=1 -XX:+UseSerialGC"
for name in [name for name in os.environ if name.startswith(_NOT_INHERITED)]:
    del os.environ[name]
# With these, no cloud's client can be made, here or in a child. So a stray URL asks nobody.
os.environ["AWS_ALLOW_HTTP"] = os.environ["GOOGLE_SERVICE_ACCOUNT"] = "use the bucket fixture"


@pytest.fixture(scope="session", autouse=True)
def cache_of_our_own(tmp_path_factory):
    os.environ["TILE_ASSETS_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def sample_out(tmp_path_factory):
    """The tables of the committed sample. Tests only read them, so all workers share one build."""
    base = tmp_path_factory.getbasetemp()
    out = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "sample" / "tables"
    with resolve_uri(out.with_name("lock")).lock():
        if not out.with_name("built").exists():
            build(SAMPLE, out)
            out.with_name("built").touch()
    return out


@pytest.fixture(autouse=True)
def heavy_programs_only_when_slow(request, monkeypatch):
    monkeypatch.setattr(needs, "IS_QUICK", not request.node.get_closest_marker("slow"))


@pytest.fixture
def source(tmp_path):
    return tmp_path / "source"


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def small_shards(monkeypatch):
    """Two files a shard, so that a handful of files make several."""
    monkeypatch.setattr("tile_assets._src.snapshots.sharding.SHARD_FILES", 2)


@pytest.fixture(scope="session")
def real_out(tmp_path_factory):
    out = tmp_path_factory.mktemp("real") / "tables"
    build(real_files() / "npz", out)
    return out


@pytest.fixture(scope="session")
def bucket_server():
    with serving() as server:
        yield server


@pytest.fixture
def bucket(request, tmp_path):
    """The URL of an empty bucket, on a machine with an empty cache.

    The bucket is in memory, unless the test takes `bucket_server` or is marked `server`.
    """
    with pytest.MonkeyPatch.context() as patch:  # Not the test's, which it may undo.
        patch.setenv("TILE_ASSETS_CACHE", str(tmp_path / "cache"))
        if "bucket_server" in request.fixturenames or request.node.get_closest_marker("server"):
            server = request.getfixturevalue("bucket_server")
            for name, value in server.environment.items():
                patch.setenv(name, value)
            server.behave()
            yield server.new_bucket()
        else:
            stores = defaultdict(MemoryStore)
            patch.setattr("tile_assets._src.storage.client._store", lambda name, _: stores[name])
            yield f"s3://{uuid.uuid4().hex}"
