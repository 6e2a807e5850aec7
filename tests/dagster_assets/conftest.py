import dagster as dg
import pytest

from tests.dagster_assets.sites import Site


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
