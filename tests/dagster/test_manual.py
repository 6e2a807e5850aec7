"""What the manual says about the definitions is true."""

import dagster as dg
import pytest
import yaml

from tests.test_docs import PAGES, blocks
from tile_assets.definitions import defs

pytestmark = pytest.mark.slow


def test_the_reference_lists_every_check():
    checks = {check.name for asset in defs.assets for check in asset.check_specs}
    assert [
        n for n in checks if f"| `{n}` |" not in PAGES["reference/dagster.md"].read_text()
    ] == []


def test_the_launchpad_examples_are_valid_run_config():
    examples = [
        yaml.safe_load(code)
        for name in PAGES
        for _, code in blocks(name, "yaml")
        if code.startswith("resources")
    ]
    assert examples
    for example in examples:
        dg.validate_run_config(defs.resolve_job_def("tile_xla_tables"), example)
