"""Whatever a release offered is still there. Additions pass, and removals fail."""

from pathlib import Path

import pytest

from tests import needs
from tests.released.interface import interface

pytestmark = pytest.mark.slow

BROKEN = {"layout_xla_random/config/split=train 3 layouts large_binary"}
"""On purpose. The changelog has the upgrade step for each."""
RELEASES = sorted(Path(__file__).parent.glob("*.txt"))


@pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.stem)
def test_nothing_that_was_released_is_gone(release, sample_out):
    needs.extra("torch")
    then, now = set(release.read_text().splitlines()), set(interface(sample_out))

    assert len(then) > 1000
    assert sorted(line for line in then - now - BROKEN if " requires " not in line) == []
    # What a released function or command requires, a released program must have been passing.
    demands = [line for line in now - then if " requires " in line]
    assert [line for line in demands if line.split(" requires ")[0].split(" -")[0] in then] == []
