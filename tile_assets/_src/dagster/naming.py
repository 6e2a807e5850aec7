"""The names of one project's definitions, which must not clash with another's."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Self

import dagster as dg

from tile_assets._src.errors import TileAssetsError
from tile_assets._src.options import read_variable
from tile_assets._src.schema.collections import SPLITS
from tile_assets._src.utils.arguments import as_tuple

SPLIT_PARTITIONS = dg.StaticPartitionsDefinition(list(SPLITS))


def model_step(model: str) -> str:
    """Return what follows the collection in the name of the step of a user's model."""
    return f"model_{model}"


@dataclass(frozen=True)
class Names:
    """The default is that of `tile_assets.definitions`, which has a code location to itself."""

    prefix: tuple[str, ...] = ()
    warehouse: str = "warehouse"
    engine: str = "engine"

    @classmethod
    def embedded(cls, key_prefix: str | Sequence[str] | None) -> Self:
        parts = [read_variable("key_prefix", part) for part in as_tuple(key_prefix or None)]
        if not all(
            isinstance(p, str) and re.fullmatch(r"[\w-]+(/[\w-]+)*", p, re.A) for p in parts
        ):
            raise TileAssetsError(
                f"key_prefix is {key_prefix!r}. Pass a name of ASCII letters, digits, '_' and '-', "
                "or a list of such names."
            )
        names = cls(tuple(name for part in parts for name in part.split("/")))
        stem = names.of("") if parts else "tile_assets_"
        return cls(names.prefix, f"{stem}warehouse", f"{stem}engine")

    def key(self, *path: str) -> dg.AssetKey:
        return dg.AssetKey([*self.prefix, *path])

    def of(self, name: str) -> str:
        """Add the prefix to the name of a group, an op, a job, a sensor or a schedule."""
        return "_".join((*self.prefix, name)).replace("-", "_")

    def steps(self, collections: Iterable[str], models: Iterable[str]) -> set[str]:
        kinds = ("files", "tables", "ranker", "comparison", "tfrecords", *map(model_step, models))
        ops = {self.of(f"{collection}__{kind}") for collection in collections for kind in kinds}
        return {*ops, self.key("submission").to_python_identifier()}

    def tables_job(self, collection: str) -> str:
        return self.of(f"{collection}_tables")

    def files(self, collection: str) -> str:
        """Return the name of the file assets' group, job and partitions."""
        return self.of(f"{collection}_files")

    def file_partitions(self, collection: str) -> dg.DynamicPartitionsDefinition:
        return dg.DynamicPartitionsDefinition(name=self.files(collection))
