"""The Dagster code location."""

import os as _os

from tile_assets._orchestration.automation import Automation as _Automation
from tile_assets._orchestration.definitions import build_definitions as _build_definitions

__all__ = ["defs"]

defs = _build_definitions(automation=_Automation.from_environment(_os.environ))
