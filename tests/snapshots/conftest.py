import pytest

from tile_assets._src.storage.uri import resolve_uri


def pytest_generate_tests(metafunc):
    if "out" in metafunc.fixturenames:
        is_local = metafunc.definition.get_closest_marker("disk_only")
        bucket = pytest.param("bucket", marks=pytest.mark.slow)
        metafunc.parametrize("out", ["disk"] if is_local else ["disk", bucket], indirect=True)


@pytest.fixture
def out(request, tmp_path):
    if request.param == "disk":
        return tmp_path / "out"
    return resolve_uri(request.getfixturevalue("bucket")) / "out"
