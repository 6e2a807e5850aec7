"""What the sensors and the schedules share: their settings, and how they ask for runs."""

import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import dagster as dg

from tile_assets._build.inspecting import SplitStatus
from tile_assets._build.listing import Scope
from tile_assets._build.pipeline import Options, Pipeline
from tile_assets._dagster.steps import SETTLE_TAG, range_tags, split_ranges
from tile_assets._errors import TileAssetsError
from tile_assets._schema.collections import SPLITS

_HASH_LIMIT = 300 * 10**6

Job = Any
"""What `define_asset_job` returns, which Dagster gives no public name."""


@dataclass(frozen=True)
class Automation:
    cron: str = "0 2 * * *"
    timezone: str = "UTC"
    settle_seconds: float = 10
    """How long a file must have been still before automation reads it."""

    @classmethod
    def from_environment(cls, environment: Mapping[str, str]) -> Self:
        settle = environment.get("TILE_ASSETS_SETTLE_SECONDS") or str(cls.settle_seconds)
        if not settle.replace(".", "", 1).isdecimal():
            raise TileAssetsError(
                f"TILE_ASSETS_SETTLE_SECONDS is {settle!r}. Give a number of seconds."
            )
        cron = environment.get("TILE_ASSETS_CRON") or cls.cron
        return cls(cron, environment.get("TILE_ASSETS_TIMEZONE") or cls.timezone, float(settle))

    def scope(self) -> Scope:
        return Scope(settled_by=time.time() - self.settle_seconds, hash_limit=_HASH_LIMIT)

    def requests(
        self, collection: str, due: Sequence[str], found: Sequence[SplitStatus]
    ) -> Iterator[dg.RunRequest]:
        # A split that may fail goes alone, so that it holds up no other.
        troubled = {each.state.split for each in found if each.plan.bad or not each.in_source}
        sound = [split for split in SPLITS if split not in troubled]
        together = split_ranges([split for split in due if split in sound], sound)
        for splits in (*together, *([split] for split in due if split in troubled)):
            tags = range_tags(splits) | {SETTLE_TAG: str(self.settle_seconds)}
            yield dg.RunRequest(job_name=job_name(collection), tags=tags)


def job_name(collection: str) -> str:
    return f"{collection}_tables"


def usable(options: Options) -> Pipeline:
    pipeline = Pipeline.open(options)
    pipeline.require_fit(pipeline.store.latest().collections)
    return pipeline
