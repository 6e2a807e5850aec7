"""The Dagster code location, of the project at TILE_ASSETS_PROJECT if there is one."""

import json as _json
import os as _os

from tile_assets._src.dagster.code_location import UI_FLAGS as _UI_FLAGS
from tile_assets._src.dagster.code_location import own_location as _own_location
from tile_assets._src.project import load_project as _load_project

__all__ = ["defs"]

defs = _own_location(
    _load_project(None, **_json.loads(_os.environ.get(_UI_FLAGS, "{}"))), _os.environ
)
