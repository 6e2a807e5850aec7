"""Loader states from the releases of formats 1 and 2."""

from collections.abc import Mapping
from typing import Any

_LATER_SETTINGS = {"shuffle_configs": False, "segment_nodes": None, "segments": None}


def with_later_settings(state: Mapping[str, Any]) -> dict[str, Any]:
    """Add the options that `GraphBatches` did not have then, with the values that turn them off."""
    return {**_LATER_SETTINGS, **state}
