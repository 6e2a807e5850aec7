import gc
import os
import sys
import uuid
from collections import defaultdict

import pytest
from obstore.store import MemoryStore

from tests import needs
from tests.bucket_server import serving
from tests.building import build
from tests.needs import SAMPLE, real_files
from tile_assets._src.storage.uri import resolve_uri

_LAUNCHERS = ("RANK", "WORLD_SIZE", "HOROVOD_", "OMPI_", "PMI_", "MV2_", "SLURM_", "TF_CONFIG")
_NOT_INHERITED = ("TILE_ASSETS_", "DAGSTER_HOME", "AWS_", "GOOGLE_", "AZURE_", *_LAUNCHERS)
_LONGEST = (
    "dagster/test_ui.py",
    "spark",
    "snapshots/test_crashes.py",
    "test_docs.py",
    "loaders/test_launchers.py",
)

# The frameworks make millions of objects, which the collector would scan again and again.
gc.set_threshold(200_000)
# Tests run side by side, so a library's idle threads must not spin while they wait.
os.environ["OMP_WAIT_POLICY"] = "passive"
os.environ["OPENBLAS_NUM_THREADS"] = "1"
os.environ["SPARK_LOCAL_IP"] = "127.0.0.1"
os.environ["DAGSTER_DISABLE_TELEMETRY"] = "1"
# These JVMs end before optimised code would pay for its compiling.
os.environ["JAVA_TOOL_OPTIONS"] = "-XX:TieredStopAtLevel=1 -XX:+UseSerialGC"
for name in [name for name in os.environ if name.startswith(_NOT_INHERITED)]:
    del os.environ[name]
# With these, no cloud's client can be made, here or in a child. So a stray URL asks nobody.
os.environ["AWS_ALLOW_HTTP"] = os.environ["GOOGLE_SERVICE_ACCOUNT"] = "use the bucket fixture"
# Nor can a cloud's SDK find the developer's sign-in, or ask a metadata address.
for name in ("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE", "CLOUDSDK_CONFIG"):
    os.environ[name] = os.devnull
os.environ["AWS_EC2_METADATA_DISABLED"] = os.environ["NO_GCE_CHECK"] = "true"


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
            patch.setattr("tile_assets._src.storage.client._store", lambda name, *_: stores[name])
            yield f"s3://{uuid.uuid4().hex}"


@pytest.fixture(scope="session")
def spark():
    """One session for all tests: a real cluster of two executor processes, on loopback."""
    needs.extra("pyspark")
    needs.program("java")
    from pyspark.sql import SparkSession

    settings = {
        "spark.driver.host": "127.0.0.1",
        "spark.driver.bindAddress": "127.0.0.1",
        # Far less than the tests' rows take, so those cannot pass through the driver.
        "spark.driver.memory": "480m",
        "spark.driver.maxResultSize": "1m",
        "spark.sql.shuffle.partitions": "3",
        "spark.ui.enabled": "false",
        "spark.ui.showConsoleProgress": "false",
    }
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYSPARK_PYTHON", sys.executable)
        builder = SparkSession.builder.master("local-cluster[2,1,1024]").config(map=settings)
        session = builder.getOrCreate()
    yield session
    session.stop()


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Keep each file on one worker, and all tests that share the Spark session on one.

    The groups that take longest start first, so that no worker is left alone with one at the end.
    """

    def group_of(item):
        if "spark" in item.fixturenames:
            return "spark"
        return item.path.relative_to(needs.ROOT / "tests").as_posix()

    def position(item):
        group = group_of(item)
        return _LONGEST.index(group) if group in _LONGEST else len(_LONGEST)

    items.sort(key=position)
    for item in items:
        item.add_marker(pytest.mark.xdist_group(group_of(item)))
