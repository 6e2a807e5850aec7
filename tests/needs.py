"""What a test may lack on a contributor's machine: it skips there, and fails under CI."""

import importlib.util
import os
import shutil
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parent.parent
SAMPLE = ROOT / "data" / "sample"
REAL = ROOT.parent / "shared" / "real"


def _lacking(reason):
    if os.environ.get("CI"):
        pytest.fail(reason, pytrace=False)
    pytest.skip(reason, allow_module_level=True)


def extra(module):
    if importlib.util.find_spec(module) is None:
        _lacking(f"the optional package {module} is not installed")


def program(*names):
    """The path of the first of these programs that is installed."""
    return next(filter(None, map(shutil.which, names)), None) or _lacking(
        f"the program {names[0]} is not installed"
    )


def real_files():
    """The real files are not part of the project, so their absence never fails."""
    if not REAL.is_dir():
        pytest.skip("no real TpuGraphs files in ../shared/real", allow_module_level=True)
    return REAL
