"""The public interface as lines of text, one for each thing that a user's program can rely on.

To pin a release, run `python -m tests.released.interface` on it, and save what it prints beside
this file as `<commit>.txt`.
"""

import inspect
import json
import os
import pkgutil
import tempfile
from importlib import import_module
from pathlib import Path

import click
import pyarrow.parquet as pq
from click.testing import CliRunner

import tile_assets
from tile_assets._src.cli.main import main

SAMPLE = Path(tile_assets.__file__).parent.parent / "data" / "sample"


def signature(name, function):
    for place, parameter in enumerate(inspect.signature(function).parameters.values()):
        if parameter.kind in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL):
            yield f"{name} takes {parameter.kind.description}"
            continue
        yield f"{name} takes {parameter.name}"
        if parameter.kind is not parameter.KEYWORD_ONLY:
            yield f"{name} takes {parameter.name} at {place}"
        if parameter.default is parameter.empty:
            yield f"{name} requires {parameter.name}"
        else:
            yield f"{name} defaults {parameter.name} to {parameter.default!r}"


def python():
    public = [m.name for m in pkgutil.iter_modules(tile_assets.__path__) if m.name[0] != "_"]
    for module in (tile_assets, *(import_module(f"tile_assets.{name}") for name in public)):
        for name in module.__all__:
            value, name = getattr(module, name), f"{module.__name__}.{name}"
            yield name
            if inspect.isfunction(value):
                yield from signature(name, value)
            elif inspect.isclass(value) and not issubclass(value, Exception):
                yield from signature(name, value)
                yield from members(name, value)


def members(name, cls):
    ours = [base for base in cls.__mro__ if base.__module__.startswith("tile_assets")]
    protocols = ("__call__", "__enter__", "__exit__", "__iter__", "__len__")
    for member in sorted({member for base in ours for member in vars(base)}):
        if member[0] != "_" or member in protocols:
            yield f"{name}.{member}"
            if member[0] != "_" and inspect.isroutine(getattr(cls, member)):
                yield from signature(f"{name}.{member}", getattr(cls, member))


def commands():
    for name in main.list_commands(None):
        yield f"tile-assets {name}"
        for parameter in main.get_command(None, name).params:
            is_option = isinstance(parameter, click.Option)
            for flag in (*parameter.opts, *parameter.secondary_opts) if is_option else ["ARGUMENT"]:
                facts = parameter.to_info_dict()
                line = f"tile-assets {name} {flag}"
                yield f"{line} {'is a switch' if facts.get('is_flag') else 'takes a value'}"
                if parameter.multiple:
                    yield f"{line} repeats"
                if parameter.required:
                    yield f"{line} requires a value"
                default = facts["default"]
                if isinstance(default, list | tuple) and len(default) == 1:
                    (default,) = default
                if isinstance(default, str | int):
                    yield f"{line} defaults to {default}"
                if flag != "--collection":  # The tests of each command try the collections.
                    yield from (f"{line} accepts {c}" for c in facts["type"].get("choices", ()))


def config(path, config_type, depth):
    for name, field in getattr(config_type, "fields", {}).items():
        if hasattr(field.config_type, "fields") and depth:
            yield from config(f"{path}.{name}", field.config_type, depth - 1)
        elif ".config" in path:
            yield f"{path}.{name}"


def dagster():
    from tile_assets.definitions import defs

    for spec in defs.resolve_all_asset_specs():
        partitions = getattr(spec.partitions_def, "name", None) or spec.partitions_def
        yield f"asset {spec.key.to_user_string()} in {spec.group_name}, by {partitions}"
    for asset in defs.assets:
        for check in asset.check_specs:
            yield f"check {check.key.to_user_string()}, blocking {check.blocking}"
    yield from (f"job {job.name}" for job in defs.jobs)
    yield from (f"sensor {s.name}, {s.default_status.name}" for s in defs.sensors)
    yield from (f"schedule {s.name}, {s.default_status.name}" for s in defs.schedules)
    schema = defs.resolve_implicit_global_asset_job_def().run_config_schema.config_type
    for section in ("execution", "ops", "resources"):
        yield from config(f"run config {section}", schema.fields[section].config_type, 2)


def output(out):
    for collection in ("tile_xla", "layout_xla_random"):
        for folder in sorted((out / collection).glob("*/split=train")):
            table = f"{collection}/{folder.parent.name}/{folder.name}"
            schema = pq.read_schema(next(folder.glob("*.parquet")))
            yield from (f"{table} {at} {f.name} {f.type}" for at, f in enumerate(schema))
    status = json.loads(CliRunner().invoke(main, ["status", "--out", str(out), "--json"]).stdout)
    tile = status["collections"]["tile_xla"]
    for fields in (status, status["settings"], tile, tile["tables"]["node"]["train"]):
        yield from (f"status --json has {key}" for key in fields)


def results(out):
    """The keys and attributes of what the documented calls return."""
    project = tile_assets.Project(out=out)
    guess = tile_assets.scan("examples", "valid", out=out).select(
        "file_id", "config_id", prediction="output_bounds_product"
    )
    scores = tile_assets.score(guess.collect(), out=out)
    rows = tile_assets.Batches.from_table(out=out, scale="standard")
    mappings = {
        "history": project.history()[0],
        "diff": project.diff(1),
        "gc": project.gc(dry_run=True),
        "scores.overall": scores.overall,
        "scores.by_graph": scores.by_graph.columns,
        "scores.by_program": scores.by_program.columns,
        "scores.by_collection": scores.by_collection.columns,
        "a batch of rows": next(iter(rows)),
        "a scaling": rows.scaling,
        "a fold": tile_assets.folds(2, out=out)[0]._fields,
    }
    for collection in ("tile_xla", "layout_xla_random"):
        graphs = tile_assets.GraphBatches("train", collection, out, pad=True)
        mappings[f"a batch of {collection} graphs"] = batch = next(iter(graphs))
        place = batch["file_id"][0], "train", collection, out
        mappings[f"the arrays of {collection}"] = tile_assets.load_arrays(*place)
        mappings[f"a node of {collection}"] = tile_assets.load_graph(*place).nodes[0]
    for name, keys in mappings.items():
        yield from (f"{name} has {key}" for key in keys)
    for name, value in (("a build", project.build(dry_run=True)), ("scores", scores)):
        yield from (f"{name} has .{each}" for each in dir(value) if each[0] != "_")


def component():
    fields = tile_assets.dagster.TileAssetsComponent.model_fields
    yield from (f"defs.yaml takes {name}" for name in fields)


def interface(out):
    return [*python(), *commands(), *dagster(), *component(), *output(out), *results(out)]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.environ["DAGSTER_DISABLE_TELEMETRY"] = "1"
        CliRunner().invoke(main, ["build", "--source", str(SAMPLE), "--out", folder])
        print(*interface(Path(folder)), sep="\n")
