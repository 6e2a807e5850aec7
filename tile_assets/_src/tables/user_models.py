"""Users' models: functions that train on the tables, and return predictions."""

from __future__ import annotations  # So that `help` shows them as they are written.

import inspect
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, overload

from tile_assets._src.errors import TileAssetsError, format_list
from tile_assets._src.kinds import KINDS
from tile_assets._src.tables.user_features import (
    checked_kinds,
    name_and_origin,
    required_parameters,
)

Function = Callable[..., Any]
_ARGUMENTS = ("collection", "out", "snapshot")


@dataclass(frozen=True)
class UserModel:
    name: str
    description: str
    function: Function
    kinds: tuple[str, ...]
    version: str
    origin: str

    @property
    def title(self) -> str:
        return f"The model {self.name} ({self.origin})"

    @property
    def declaration(self) -> tuple[object, ...]:
        return (self.version,)

    def __repr__(self) -> str:
        return f"<model {self.name}>"

    def __call__(self, *arguments: Any, **named: Any) -> Any:
        """Call the function itself. Nothing is stored."""
        return self.function(*arguments, **named)

    def run(self, collection: str, out: str, snapshot: int) -> Any:
        """Call the function with those of the three arguments that it takes."""
        parameters = inspect.signature(self.function).parameters
        takes_any = any(each.kind == each.VAR_KEYWORD for each in parameters.values())
        given = dict(zip(_ARGUMENTS, (collection, out, snapshot), strict=True))
        return self(
            **{name: each for name, each in given.items() if takes_any or name in parameters}
        )


@overload
def model(function: Function, /) -> UserModel: ...


@overload
def model(
    *, kinds: Sequence[str] | None = None, version: int | str | None = None
) -> Callable[[Function], UserModel]: ...


def model(
    function: Function | None = None,
    /,
    *,
    kinds: Sequence[str] | None = None,
    version: int | str | None = None,
) -> Any:
    """Make a function a model of a `Project`, with an asset, stored predictions and scores.

    The function takes `collection`, `out` and `snapshot`, which it passes to whatever reads the
    tables. It returns predictions for valid and test, in any form that `score` takes.

    Args:
        function: The function, if the decorator is written without arguments.
        kinds: ["tile"] or ["layout"], if it is not for both.
        version: A label of your own. Changing it makes the stored predictions stale.
    """
    chosen = checked_kinds(kinds) or tuple(KINDS)

    def declare(function: Function) -> UserModel:
        name, origin = name_and_origin(function, "model")
        description = (inspect.getdoc(function) or "A model of the project.").split("\n\n")[0]
        label = "" if version is None else str(version)
        declared = UserModel(name, description, function, chosen, label, origin)
        if others := [each for each in required_parameters(function) if each not in _ARGUMENTS]:
            raise TileAssetsError(
                f"{declared.title} takes {format_list(others)}, and is only given collection, out "
                "and snapshot. Rename that parameter, or give it a default."
            )
        return declared

    return declare if function is None else declare(function)


def require_models(models: Iterable[object]) -> None:
    for each in models:
        if not isinstance(each, UserModel):
            raise TileAssetsError(f"{each!r} is not a model. Write @tile_assets.model above it.")
