"""The steps from npz files to tables, and what each depends on."""

import hashlib
from dataclasses import dataclass
from functools import cache
from importlib import resources

from tile_assets._schema.collections import Kind
from tile_assets._schema.tables import AGGREGATES, BASE, Table, tables_of
from tile_assets._sources.fingerprint import digest
from tile_assets._store.ledger import schema_id
from tile_assets._store.output import BASE_STAGE, stage_of

_PACKAGE = resources.files("tile_assets")


@dataclass(frozen=True)
class Stage:
    name: str
    modules: tuple[str, ...]
    """The code that decides its rows."""
    reads: tuple[str, ...] = ()
    settings: tuple[str, ...] = ()

    @property
    def table_names(self) -> tuple[str, ...]:
        return BASE if self.name == BASE_STAGE else (self.name,)

    def tables(self, kind: Kind) -> list[Table]:
        return [tables_of(kind)[name] for name in self.table_names]

    @property
    def upstream(self) -> list["Stage"]:
        """Every stage that must be current first, in order."""
        direct = [STAGES[stage_of(table)] for table in self.reads]
        reached = {*direct, *(stage for parent in direct for stage in parent.upstream)}
        return [stage for stage in STAGES.values() if stage in reached]


_AGGREGATES = ("_features.aggregates", "_features.arrays")
STAGES = {
    stage.name: stage
    for stage in (
        Stage(
            BASE_STAGE,
            (
                *("_pipeline.convert", "_features.base_rows", "_features.computations"),
                *("_features.identity", "_sources.dag", "_sources.layouts", "_sources.npz"),
                "_sources.validation",
            ),
        ),
        Stage("opcode_counts", _AGGREGATES, ("node",)),
        Stage("node_sums", _AGGREGATES, ("node",)),
        Stage(
            "graph_features",
            ("_features.graph_stats", "_sources.dag", *_AGGREGATES),
            ("node", "edge", "config", "computation"),
        ),
        Stage(
            "training",
            (
                *("_reading.examples", "_features.arrays", "_features.examples"),
                *("_features.identity", "_features.layout_summary", "_features.moments"),
                "_features.sampling",
            ),
            ("config", "node", *AGGREGATES),
            ("seed", "max_configs", "dedupe"),
        ),
        Stage("column_stats", ("_features.moments",), ("training",)),
    )
}
BASE_TABLES = STAGES[BASE_STAGE]
COLUMN_STATS = STAGES["column_stats"]


@cache
def code_version(stage: Stage, kind: Kind) -> str:
    """Follows the source text, so that nobody has to remember to raise a number."""
    # A stage's checks and its glue count too: their verdicts are stored with its shards.
    glue = () if stage is BASE_TABLES else ("_pipeline.derive",)
    modules = (*stage.modules, *glue, "_pipeline.checks")
    texts = [(_PACKAGE / f"{name.replace('.', '/')}.py").read_text("utf-8") for name in modules]
    hashes = [hashlib.sha256(text.encode()).hexdigest() for text in texts]
    return digest(hashes, [schema_id(table) for table in stage.tables(kind)])[:12]
