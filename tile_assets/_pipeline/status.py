"""The state of an output as plain data, which `status --json` prints."""

from collections.abc import Sequence
from typing import Any

from tile_assets._pipeline.cautions import CAUTIONS, published_files
from tile_assets._pipeline.profile import standing_outcome
from tile_assets._pipeline.stages import STAGES
from tile_assets._pipeline.survey import Survey
from tile_assets._pipeline.warehouse import Warehouse
from tile_assets._store.output import FORMAT_VERSION


def status_of(warehouse: Warehouse, surveys: Sequence[Survey]) -> dict[str, Any]:
    def is_current(found: Survey) -> bool:
        failing = found.bad and warehouse.settings.on_bad_file == "fail"
        return found.in_source and not found.stale and not failing

    names = dict.fromkeys(found.collection.name for found in surveys)
    return {
        "format_version": FORMAT_VERSION,
        "source": str(warehouse.source.root),
        "out": str(warehouse.output.root),
        "synthetic": warehouse.output.is_synthetic,
        "settings": warehouse.settings.as_dict(),
        "current": bool(surveys) and all(map(is_current, surveys)),
        "collections": {
            name: _collection(warehouse, name, [s for s in surveys if s.collection.name == name])
            for name in names
        },
    }


def _collection(warehouse: Warehouse, name: str, surveys: Sequence[Survey]) -> dict[str, Any]:
    tables: dict[str, dict[str, Any]] = {}
    failed: dict[str, list[str]] = {}
    for found in surveys:
        for stage in STAGES.values():
            for table in stage.table_names:
                outcome = standing_outcome(warehouse.output, name, found.split, table)
                tables.setdefault(table, {})[found.split] = {
                    "rows": outcome.rows(table),
                    "bytes": outcome.size(table),
                    "shards": len(outcome.records),
                    "stale": dict(found.plans[stage.name].reasons),
                }
            for record in outcome.records.values():
                for check, ids in record.failures.items():
                    failed.setdefault(check, []).extend(f"{found.split}/{name}" for name in ids)
    files = published_files(warehouse.output, name)
    warned = {caution.name: findings for caution in CAUTIONS if (findings := caution.find(files))}
    return {
        "tables": tables,
        "bad_files": {
            f"{s.split}/{name}": file.error for s in surveys for name, file in s.bad.items()
        },
        "missing_from_source": [found.split for found in surveys if not found.in_source],
        "failed_checks": failed,
        "warnings": warned,
    }
