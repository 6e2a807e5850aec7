"""The user's training parameters, merged over our defaults."""

import json
import re
import reprlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np

from tile_assets._src.errors import Option, TileAssetsError, import_extra, suggest
from tile_assets._src.evaluation.baseline.ignored_params import refuse_ignored
from tile_assets._src.kinds.kind import Kind
from tile_assets._src.utils.arguments import check_int
from tile_assets._src.utils.machine import available_cores

MAX_RELEVANCE = 31
"""A ranker learns relevance labels from 0, for the slowest config, up to this."""
ROUNDS = 200

_NOT_PARAMS = {
    "num_iterations": ("Use ", Option("rounds")),
    "early_stopping_round": ("Use ", Option("early_stopping")),
    "num_class": ("It predicts one number for each config",),
    "linear_tree": ("It needs trees whose leaves are constants",),
}
_SEE = "LightGBM's manual lists its parameters."


@dataclass(frozen=True)
class TrainConfig:
    params: dict[str, Any] = field(default_factory=dict)
    rounds: int = ROUNDS
    early_stopping: int | None = None

    @classmethod
    def checked(cls, params: object, rounds: object, early_stopping: object) -> Self:
        try:
            given = json.loads(json.dumps({**(params or {})}, default=lambda v: v.tolist()))  # type: ignore[dict-item]
        except (TypeError, AttributeError):
            raise TileAssetsError(
                f"params is {reprlib.repr(params)}. Pass numbers and text by LightGBM's names, as "
                'in {"num_leaves": 63}.'
            ) from None
        patience = (
            None if early_stopping is None else check_int("early_stopping", early_stopping, 1)
        )
        return cls(
            _main(given), check_int("rounds", ROUNDS if rounds is None else rounds, 1), patience
        )

    def parameters(self, kind: Kind, seed: int, features: Sequence[str]) -> dict[str, Any]:
        """Return the parameters for LightGBM, after checking that it accepts them."""
        defaults = {
            "label_gain": list(range(MAX_RELEVANCE + 1)),
            "learning_rate": 0.1,
            "num_leaves": 31,
            "max_bin": 63,
            "feature_fraction": 0.9,
            "metric": "none",
            "seed": seed % 2**31,
            "deterministic": True,
            "force_col_wise": True,
            "num_threads": available_cores(),
            "verbosity": -1,
            "feature_pre_filter": False,
            **kind.ranker_parameters,
        }
        lightgbm, parameters = import_extra("lightgbm", "model"), defaults | self.params
        refuse_ignored(self.params, parameters)
        with explain_lightgbm_errors():  # Now, rather than when all the rows have been read.
            rows = np.eye(4, len(features))
            trial = lightgbm.Dataset(
                rows, np.arange(4), group=[4], feature_name=features, params=parameters
            )
            lightgbm.Booster(parameters, trial)
        return parameters


def _main(params: Mapping[str, Any]) -> dict[str, Any]:
    """Replace aliases with main names.

    LightGBM would ignore a misspelt name, or a default's alias.
    """
    if not params:
        return {}
    aliases = import_extra("lightgbm", "model").basic._ConfigAliases._get_all_param_aliases()
    main = {alias: name for name, others in aliases.items() for alias in (name, *others)}
    for name in params.keys() - main.keys():
        raise TileAssetsError(f"LightGBM has no parameter {name}.{suggest(name, main)} {_SEE}")
    for name in params:
        if way_out := _NOT_PARAMS.get(main[name]):
            raise TileAssetsError(f"The baseline cannot take {name} in params. ", *way_out, ".")
    return {main[name]: value for name, value in params.items()}


@contextmanager
def explain_lightgbm_errors() -> Iterator[None]:
    try:
        yield
    except import_extra("lightgbm", "model").basic.LightGBMError as error:
        reason = re.sub(r" at \S+, line \d+ \.", "", str(error)).strip().rstrip(".")
        raise TileAssetsError(f"LightGBM refuses the params: {reason}. {_SEE}") from None
