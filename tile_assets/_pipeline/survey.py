"""What is built, and what a build would do. Nothing here writes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tile_assets._pipeline.base_plan import BasePlan, Scope, plan_base
from tile_assets._pipeline.derived_plan import follow_on, standing_plans
from tile_assets._pipeline.plan import Plan
from tile_assets._pipeline.stages import STAGES
from tile_assets._pipeline.warehouse import Warehouse
from tile_assets._schema.collections import COLLECTIONS, SPLITS, Collection
from tile_assets._store.manifest import FileRecord
from tile_assets._store.output import BASE_STAGE, Output


@dataclass(frozen=True)
class Survey:
    collection: Collection
    split: str
    plans: dict[str, Plan[Any]]
    """By stage."""
    in_source: bool

    @property
    def stale(self) -> bool:
        return any(plan.reasons for plan in self.plans.values())

    @property
    def bad(self) -> dict[str, FileRecord]:
        """The files that earlier runs found bad, and that have not changed since."""
        base = self.plans[BASE_STAGE]
        return base.rejected if isinstance(base, BasePlan) else {}


def survey_split(warehouse: Warehouse, collection: Collection, split: str, scope: Scope) -> Survey:
    output, settings, stages = warehouse.output, warehouse.settings, list(STAGES.values())
    files = warehouse.source.files(collection.name, split)
    if not files:
        plans = standing_plans(output, collection, split, stages, settings)
        return Survey(collection, split, plans, in_source=False)
    if warehouse.replaces_everything:
        output = Output(output.state / "nothing")
    base = plan_base(output, collection, split, files, settings, warehouse.engine, scope)
    plans = follow_on(base, collection.kind, stages[1:], settings, scope.force)
    return Survey(collection, split, plans, in_source=True)


def survey(
    warehouse: Warehouse,
    collections: Sequence[str] = tuple(COLLECTIONS),
    splits: Sequence[str] = SPLITS,
    scope: Scope | None = None,
) -> list[Survey]:
    """Each split that is in the source or in the output."""
    return [
        survey_split(warehouse, COLLECTIONS[name], split, scope or Scope())
        for name in collections
        for exists in [{*warehouse.source.splits(name), *warehouse.output.known_splits(name)}]
        for split in splits
        if split in exists
    ]
