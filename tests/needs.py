"""What a test may lack on a contributor's machine: it skips there, and fails under CI."""

import importlib.util
import os
import shutil
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parent.parent
SAMPLE = ROOT / "data" / "sample"
REAL = ROOT.parent / "shared" / "real"
IS_QUICK = False
_HEAVY = ("chromium", "java", "pyspark", "tensorflow")


def _lacking(reason):
    if os.environ.get("CI"):
        pytest.fail(reason, pytrace=False)
    pytest.skip(reason, allow_module_level=True)


def _refuse_if_quick(name):
    assert not (IS_QUICK and name in _HEAVY), f"mark a test that needs {name} as slow"


def extra(module):
    _refuse_if_quick(module)
    if importlib.util.find_spec(module) is None:
        _lacking(f"the optional package {module} is not installed")


def program(*names):
    """The path of the first of these programs that is installed."""
    _refuse_if_quick(names[0])
    return next(filter(None, map(shutil.which, names)), None) or _lacking(
        f"the program {names[0]} is not installed"
    )


def real_files():
    """The real files are not part of the project, so their absence never fails."""
    if not REAL.is_dir():
        pytest.skip("no real TpuGraphs files in ../shared/real", allow_module_level=True)
    return REAL
