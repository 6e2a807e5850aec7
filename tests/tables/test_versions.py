"""Outputs rebuild a table when its version changes, so its values must not change without that."""

import hashlib

import polars as pl
import pytest

from tile_assets import scan
from tile_assets._src.kinds import kind_of
from tile_assets._src.tables.costs import COSTS
from tile_assets._src.tables.registry import tables_of

COLLECTIONS = ("tile_xla", "layout_xla_random")
GOLDEN = {
    "tile_xla/file 1": "e447130b5933",
    "tile_xla/node 1": "e6e5f1d40590",
    "tile_xla/edge 1": "feebecf983e0",
    "tile_xla/config 1": "4f395e47d7f3",
    "tile_xla/computation 1": "499d740c1078",
    "tile_xla/opcode_counts 1.1": "69cc30878114",
    "tile_xla/node_sums 1.1": "4e922a24291e",
    "tile_xla/graph_features 1.1.1.1.1": "1a89a65944c1",
    "tile_xla/training 1.1.1.1.1.1.1.1": "d2f95cb423c5",
    "tile_xla/column_stats 1.1.1.1.1.1.1.1.1": "12a7b325c439",
    "tile_xla/tile_costs 1.1.1.1": "fd55944e251c",
    "layout_xla_random/file 1": "499849a9a50a",
    "layout_xla_random/node 1": "42285206d4b5",
    "layout_xla_random/edge 1": "7e63d2bb1cf7",
    "layout_xla_random/config 1": "21a36f44d0db",
    "layout_xla_random/choice 1": "32645477c280",
    "layout_xla_random/computation 1": "d758e8fb20e9",
    "layout_xla_random/opcode_counts 1.1": "48e94d1acfbd",
    "layout_xla_random/node_sums 1.1": "2f7fc99348b3",
    "layout_xla_random/graph_features 1.1.1.1.1": "35d0ec944cd0",
    "layout_xla_random/training 1.1.1.1.1.1.1.1": "f28e47346871",
    "layout_xla_random/column_stats 1.1.1.1.1.1.1.1.1": "cd702597e43d",
    "layout_xla_random/layout_costs 1.1.1.1": "629a763f6ee2",
    "layout_xla_random/layout_costs 1.1.1.2": "4966be214bd8",
}
"""By the versions of a table and of those before it. Add lines, and never edit one."""


def fingerprint(rows):
    """Floats to ten digits, which is as far as processors agree."""
    text = rows.with_columns(pl.col(pl.Float64).round_sig_figs(10))
    # Spelled out, since a schema's own repr differs between versions of Python.
    spelled = f"(Schema({list(rows.schema.items())}), {text.rows()})"
    return hashlib.sha256(spelled.encode()).hexdigest()[:12]


@pytest.mark.parametrize("collection", COLLECTIONS)
def test_each_version_of_a_table_has_its_recorded_values(sample_out, collection):
    costs = COSTS[kind_of(collection).name].feature
    tables = tables_of(kind_of(collection)) | {costs.name: costs}

    def rows(name):
        if name == costs.name:
            return costs(*map(rows, costs.inputs))
        return scan(name, None, collection, sample_out).collect()

    def lineage(name):
        """A table is also rebuilt when one that it is made from is."""
        return {name}.union(*map(lineage, tables[name].inputs))

    for name in tables:
        # `choice` and `choices` are another form of `layouts`, and change only with `config`.
        made_from = [each for each in tables if each in lineage(name) - {"choice"} or each == name]
        versions = ".".join(tables[each].version for each in made_from)
        found = fingerprint(rows(name).drop("choices", strict=False))
        assert found == GOLDEN.get(f"{collection}/{name} {versions}"), (
            f"If {name} has other values on purpose, raise its version. "
            f'Then record "{collection}/{name} {versions}": "{found}".'
        )
