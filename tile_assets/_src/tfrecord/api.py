"""The functions of `tile_assets.tfrecord`."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import islice
from typing import Any, Literal

from tile_assets._src.errors import TileAssetsError
from tile_assets._src.loaders.callers import Worker, dataloader_worker, splits_new_loader
from tile_assets._src.loaders.ranks import Ranks
from tile_assets._src.storage.uri import Location, is_location, resolve_uri
from tile_assets._src.tfrecord import folders, mixing, reader, staging, writer
from tile_assets._src.tfrecord.defaults import EXAMPLES_PER_FILE
from tile_assets._src.tfrecord.description import Feature
from tile_assets._src.tfrecord.destination import Written


def write(
    records: Iterable[Mapping[str, Any]] | Any,
    to: Location,
    *,
    split: str = "train",
    examples_per_file: int = EXAMPLES_PER_FILE,
    compression: Literal["gzip"] | None = None,
    float64: Literal["round", "keep"] = "round",
    names: Mapping[str, Sequence[str]] | None = None,
    replace: bool = False,
) -> Written:
    """Write `to/<split>_00000.tfrecord` and so on, and `to/<split>_feature_desc.json`.

    Args:
        records: Dicts of arrays, scalars and strings, or a Spark DataFrame. All records have the
            same features, each of one type and rank. Sizes may vary.
        float64: An Example holds only float32. "round" rounds to it. "keep" also stores the
            exact values, which `read` and `dataset` then return.
        names: For a feature, the name of each position along its last dimension.
        replace: Also replace files of this split that an earlier `write` did not make.
    """
    sharding = staging.ShardOptions(examples_per_file, compression)
    return writer.write_split(
        records, resolve_uri(to), split, sharding, float64, names or {}, replace
    )


def read(
    source: folders.Folders,
    *,
    split: str | None = None,
    collection: str | Sequence[str] | None = None,
    weights: mixing.Weights | None = None,
    seed: int = 0,
    chain: bool | Sequence[str] = False,
    rank: int | None = None,
    world_size: int | None = None,
) -> Iterator[dict[str, Any]]:
    """Yield each record as a dict of NumPy values in their original shapes, in shard order.

    Args:
        source: A folder that `write` or `tile-assets export` made. A list of folders, or a dict
            from names to folders, mixes them. A file or a pattern gives any TFRecord file's
            features as they are stored, which is flat. A `SequenceExample`'s feature lists have
            a flat array for each step.
        split: By default the only one, or else "train".
        collection: One of an export's collections, or a list of them to mix.
        weights: Each collection's part of a mix: "size" (the default), "equal", or numbers. A
            pass holds every record, and repeats collections as the weights require.
        seed: Decides the order of a mix.
        chain: Join the collections' records one to one, in place of mixing them. Features with
            the same name must agree. Given a list, only those must, and the others are kept
            apart as `<collection>_<name>`.
        rank, world_size: Read only this rank's share. By default they are those of the process
            group or the launcher, as for `Batches`.
    """
    ranks, worker = Ranks(rank, world_size), dataloader_worker(splits_new_loader())
    if is_location(source) and (files := reader.files_matching(resolve_uri(source))):
        if chain or any(option is not None for option in (split, collection, weights)):
            raise TileAssetsError(
                f"{source} names files, which are read as they are stored. To choose or mix "
                "records, give the folder that holds their description."
            )
        stored = reader.read_as_stored(files)
        return _own_share(ranks, worker, lambda part, parts: islice(stored, part, None, parts))
    plan = mixing.open_mix(source, collection, split, chain, weights, seed)
    plan(*ranks.current())  # Raises now if the arguments are wrong.
    return _own_share(ranks, worker, lambda part, parts: reader.read_plan(plan(part, parts)))


def _own_share(
    ranks: Ranks, worker: Worker | None, read_part: Callable[[int, int], Iterator[dict[str, Any]]]
) -> Iterator[dict[str, Any]]:
    """Yield this process's records. A process group or a worker may start after `read` returns."""
    ranks.refuse_second_sharding()
    rank, world_size = ranks.current()
    worker = worker or dataloader_worker(None)
    worker_id, workers = worker.share if worker else (0, 1)
    yield from read_part(rank * workers + worker_id, world_size * workers)


def dataset(
    source: folders.Folders,
    *,
    split: str | None = None,
    collection: str | Sequence[str] | None = None,
    weights: mixing.Weights | None = None,
    seed: int = 0,
    chain: bool | Sequence[str] = False,
    rank: int | None = None,
    world_size: int | None = None,
    shuffle: int = 0,
    batch_size: int | None = None,
    drop_remainder: bool = False,
) -> Any:
    """Return the records of `read` as a `tf.data.Dataset`, with static shapes where they are fixed.

    Args:
        shuffle: The records in a shuffle buffer. Shards are then shuffled and interleaved too.
        batch_size: Make batches. A feature of varying shape is padded with zeros, and
            `<name>/shape` holds each record's shape before padding.
        drop_remainder: Leave out a last batch that is short.
    """
    from tile_assets._src.tfrecord.datasets import build_dataset, without_auto_sharding

    own_rank, size = Ranks(rank, world_size).current()
    plan = mixing.open_mix(source, collection, split, chain, weights, seed)
    records = build_dataset(
        plan(own_rank, size),
        counts=[plan(each, size).records for each in range(size)],
        batch_size=batch_size,
        drop_remainder=drop_remainder,
        shuffle=shuffle,
        seed=seed,
    )
    return records if world_size is None and size == 1 else without_auto_sharding(records)


def describe(
    source: folders.Folders,
    *,
    split: str | None = None,
    collection: str | Sequence[str] | None = None,
    chain: bool | Sequence[str] = False,
) -> dict[str, Feature]:
    """Return the features of the records that `read` and `dataset` give for these arguments."""
    return mixing.open_mix(source, collection, split, chain)(0, 1).features
