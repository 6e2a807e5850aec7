from functools import cache

import dagster as dg
import pytest
from alembic.script import ScriptDirectory

from tests.dagster.sites import Site


@pytest.fixture
def instance(request):
    """In memory, where events cost a fifth, unless a schedule must open it by reference."""
    settings = {"telemetry": {"enabled": False}}
    on_disk = "on_disk" in request.fixturenames
    with (
        dg.instance_for_test(settings)
        if on_disk
        else dg.DagsterInstance.ephemeral(settings=settings) as opened
    ):
        yield opened


@pytest.fixture
def on_disk():
    """Asks for an instance in SQLite files."""


@pytest.fixture
def site(source, out, instance):
    return Site(source, out, instance)


@pytest.fixture(scope="session", autouse=True)
def migrations_read_once():
    """Dagster has Alembic load them all for each new database: a quarter of a small build."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ScriptDirectory, "from_config", cache(ScriptDirectory.from_config))
        yield
