"""The options of a project, each declared once.

`Project`, the command's flags, Dagster's run config and `defs.yaml` all follow from these fields.
"""

from __future__ import annotations  # So that `help` shows the types as they are written.

import os
from collections.abc import Iterable, Sequence
from dataclasses import KW_ONLY, Field, field, fields, replace
from numbers import Integral
from typing import Any, Literal, TypeVar, get_args, get_origin, get_type_hints

import pydantic
from pydantic import NonNegativeInt, PositiveInt

from tile_assets._src.errors import TileAssetsError, suggest
from tile_assets._src.schema.collections import Collection, in_order
from tile_assets._src.schema.settings import Settings
from tile_assets._src.storage.uri import Location, resolve_uri
from tile_assets._src.utils.arguments import as_tuple, check_choice
from tile_assets._src.utils.sizes import parse_size

AnyOptions = TypeVar("AnyOptions", bound="Options")


def _option(
    default: object,
    description: str,
    resource: Literal["warehouse", "engine"] | None = None,
    metavar: str | None = None,
) -> Any:
    """Declare an option. `resource` is the Dagster resource whose run config has it."""
    metadata = {"help": description, "resource": resource, "metavar": metavar}
    return field(default=default, metadata=metadata)


@pydantic.dataclasses.dataclass(frozen=True, repr=False, config={"arbitrary_types_allowed": True})
class Options:
    """An option that is None comes from the environment, the output or the default."""

    source: Location | None = _option(
        None,
        "The npz files. By default $TILE_ASSETS_SOURCE, the output's last source, or data/sample.",
        "warehouse",
        "DIR",
    )
    out: Location | None = _option(
        None, "The tables. By default $TILE_ASSETS_OUT, or data/tables.", "warehouse", "DIR"
    )
    _: KW_ONLY
    features: Sequence[Any] = _option((), "Functions that are decorated with `feature`.")
    curation: Any = _option(None, "A function that is decorated with `curation`.")
    models: Sequence[Any] = _option((), "Functions that are decorated with `model`.")
    collections: Sequence[str] = _option(
        (),
        "Only these collections. The first build of a collection of your own must name it.",
        metavar="NAME",
    )
    splits: Sequence[Literal["train", "valid", "test"]] = _option((), "Only these splits.")
    max_configs: NonNegativeInt | None = _option(
        None, "The most configs of one file in `training`, or 0 for all.", "warehouse"
    )
    seed: int | None = _option(None, "The seed for sampling those configs.", "warehouse")
    dedupe: bool | None = _option(None, "Merge identical configs before sampling.", "warehouse")
    on_bad_file: Literal["fail", "skip"] | None = _option(
        None, "Whether a bad file fails the build, or is left out.", "warehouse"
    )
    workers: PositiveInt | None = _option(
        None, "How many shards to work on at once. By default, one for each core.", "engine"
    )
    memory: int | str | None = _option(
        None, "A memory limit, such as 1GB. Fewer shards then run at once.", "engine", "SIZE"
    )
    engine: Literal["local", "spark"] = _option(
        "local", "Whether to work on this machine or on Spark.", "engine"
    )
    master: str | None = _option(None, "The Spark master's URL.", "engine", "URL")
    spark_conf: Sequence[str] = _option((), "Spark settings, as KEY=VALUE.", "engine", "KEY=VALUE")
    plain_folders: bool | None = _option(
        None, "Keep a copy of the latest tables in folders, for other tools."
    )

    @property
    def own_tables(self) -> tuple[Any, ...]:
        """The features, and the curation if there is one."""
        return (*self.features, *as_tuple(self.curation))

    @pydantic.model_validator(mode="before")
    @classmethod
    def _refuse_unknown(cls, given: Any) -> Any:
        """Raise as any Python function would. Pydantic would ignore a misspelt keyword."""
        for name in given.kwargs or ():
            if name not in FIELDS:
                raise TypeError(f"{cls.__name__} has no option {name!r}.{suggest(name, FIELDS)}")
        if len(given.args) > 2:
            raise TypeError(f"{cls.__name__} takes only source and out by position.")
        return given

    @pydantic.field_validator("*", mode="wrap")
    @classmethod
    def _validate(cls, value: Any, check_type: Any, info: pydantic.ValidationInfo) -> Any:
        name = str(info.field_name)
        if takes_list(name):
            value = as_tuple(value)
        if any(map(variable_of, as_tuple(value))):  # It is checked when it is read.
            return value
        if value is None:
            return FIELDS[name].default
        if name in _CONVERTERS:
            return _CONVERTERS[name](value)
        if value_type(name) is int and (isinstance(value, bool) or not isinstance(value, Integral)):
            raise TileAssetsError(f"{name} is {value!r}. Pass a whole number.")
        if value_type(name) is bool and not isinstance(value, bool):
            raise TileAssetsError(f"{name} is {value!r}. Pass True or False.")
        for each in as_tuple(value) if choices_for(name) else ():
            check_choice(name.removesuffix("s"), each, choices_for(name))
        try:
            return check_type(value)
        except pydantic.ValidationError as error:
            raise TileAssetsError(f"{name} is {value!r}. {error.errors()[0]['msg']}.") from None


FIELDS: dict[str, Field[Any]] = {each.name: each for each in fields(Options)}
CODE_OPTIONS = ("features", "curation", "models")
"""These hold Python functions, so no flag or YAML attribute follows from them."""
_TYPES = get_type_hints(Options)
_CONVERTERS: dict[str, Any] = {
    "source": lambda path: None if path == "" else resolve_uri(path),
    "out": lambda path: None if path == "" else resolve_uri(path),
    "collections": lambda names: tuple(in_order(*(Collection(name).name for name in names))),
    "memory": parse_size,
}


def takes_list(name: str) -> bool:
    return FIELDS[name].default == ()


def value_type(name: str) -> Any:
    """Return the type of an option's value, or of each of its values. Text stands for a mix."""
    declared = _TYPES[name]
    if get_origin(declared) is Literal:
        return declared
    types = [each for each in get_args(declared) if each is not type(None)]
    return types[0] if len(types) == 1 else str


def choices_for(name: str) -> tuple[str, ...]:
    """Return the values that an option can have, or nothing if it is not a choice."""
    kind = value_type(name)
    return get_args(kind) if get_origin(kind) is Literal else ()


def describe_option(name: str) -> str:
    text = str(FIELDS[name].metadata["help"])
    if hasattr(Settings, name):
        text += f" The output remembers it. The default is {str(getattr(Settings, name)).lower()}."
    return text


def with_overrides(options: AnyOptions, **given: Any) -> AnyOptions:
    """Return the options with those of the given values that are set."""
    return replace(options, **{name: v for name, v in given.items() if v not in (None, ())})


def chosen_settings(options: Options) -> dict[str, Any]:
    """Return the options that are set, among those that the output remembers."""
    values = {each.name: getattr(options, each.name) for each in fields(Settings)}
    return {name: value for name, value in values.items() if value is not None}


def variable_of(value: object) -> str | None:
    """Return the name behind a `dagster.EnvVar`, without importing Dagster."""
    return getattr(value, "env_var_name", None)


def read_variables(options: AnyOptions, names: Iterable[str] = FIELDS) -> AnyOptions:
    """Return the options with each `dagster.EnvVar` among these replaced by its value."""
    values: dict[str, Any] = {}
    for name in names:
        value = getattr(options, name)
        if not any(map(variable_of, as_tuple(value))):
            continue
        kind = value_type(name) if value_type(name) in (int, bool) else str
        items = [read_variable(name, each, kind) for each in as_tuple(value)]
        if name in ("collections", "splits"):
            items = [part.strip() for item in items for part in item.split(",")]
        values[name] = items if takes_list(name) else items[0]
    return replace(options, **values) if values else options


def read_variable(name: str, value: Any, kind: type = str) -> Any:
    """Return the value itself, unless it is a `dagster.EnvVar`."""
    variable = variable_of(value)
    if not variable:
        return value
    text = os.environ.get(variable)
    if not text:
        raise TileAssetsError(
            f"{name} comes from the environment variable {variable}, which is not set. "
            "Set it wherever sensors, schedules and runs execute."
        )
    try:
        return pydantic.TypeAdapter(kind).validate_strings(text)
    except pydantic.ValidationError as error:
        cause = error.errors()[0]["msg"]
        raise TileAssetsError(f"{name} comes from {variable}, and is {text!r}. {cause}.") from None
