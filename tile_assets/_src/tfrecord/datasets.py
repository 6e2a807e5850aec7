"""Follow a plan with tf.data. No step calls back into Python, so it runs on remote workers too."""

from collections import deque
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from tile_assets._src.errors import TileAssetsError, import_extra
from tile_assets._src.storage.backend import ChangedError
from tile_assets._src.tfrecord import union
from tile_assets._src.tfrecord.description import STORED_AS, Feature, side_key
from tile_assets._src.tfrecord.folders import Piece, RecordSource
from tile_assets._src.tfrecord.framing import rewritten
from tile_assets._src.tfrecord.mixing import STRIDE, Mix, Schedule
from tile_assets._src.tfrecord.reader import piece_frames
from tile_assets._src.utils.arguments import check_int
from tile_assets._src.utils.prefetch import prefetch

tf: Any = import_extra("tensorflow", "tensorflow")

Tensors = dict[str, Any]

_LIST_TYPES = {"float_list": tf.float32, "int64_list": tf.int64, "bytes_list": tf.string}
_PARSE_BYTES = 1 << 18
_OPEN_SHARDS = 16


def build_dataset(
    plan: Mix,
    *,
    counts: Sequence[int],
    batch_size: int | None,
    drop_remainder: bool,
    shuffle: int,
    seed: int,
) -> Any:
    """`counts` has the number of records of every rank."""
    if shuffle is True:
        raise TileAssetsError("shuffle is the size of a buffer. Give a number, such as 10_000.")
    check_int("shuffle", shuffle or 0, 0)
    if batch_size is not None:
        check_int("batch_size", batch_size, 1)
    # Chained collections must stay in step.
    shard_seed = seed if shuffle and plan.renames is None else None
    taken = list(range(len(plan.sources)))
    if plan.schedule is not None:  # A source that is never read may have no features.
        taken = [
            i for i in taken if plan.schedule.quotas[i] or plan.sources[i].description.features
        ] or taken
    parts = [_records(plan, plan.sources[i], plan.shares[i], shard_seed) for i in taken]
    if plan.schedule is not None:
        records = _mixed(plan.schedule, taken, parts)
    elif plan.renames is not None:
        records = tf.data.Dataset.zip(*parts).map(_as_is(partial(_chained, plan, plan.renames)))
    else:
        (records,) = parts
    # Gives the dataset a length, and notices a shard that has lost records.
    records = records.apply(tf.data.experimental.assert_cardinality(plan.records))
    if shuffle:
        records = records.shuffle(shuffle, seed=seed)
    if batch_size:
        records = _batched(records, plan.features, batch_size, drop_remainder)
        records = _with_equal_steps(records, plan.records, counts, batch_size, drop_remainder)
    return records.prefetch(2)


def _with_equal_steps(
    batches: Any, count: int, counts: Sequence[int], size: int, drop_remainder: bool
) -> Any:
    """Give this rank as many batches as every other, although it may have fewer records."""
    if drop_remainder:
        return batches.take(min(counts) // size)
    steps = -(-max(counts) // size)
    if -(-count // size) == steps or count < steps:
        return batches

    # Each missing batch is one record, which is split off a batch that has several.
    sizes = [size] * (count // size) + [count % size] * bool(count % size)
    for _ in range(steps - len(sizes)):
        last = max(place for place, each in enumerate(sizes) if each > 1)
        sizes[last : last + 1] = sizes[last] - 1, 1
    return batches.rebatch(sizes).apply(tf.data.experimental.assert_cardinality(steps))


def without_auto_sharding(records: Any) -> Any:
    """Keep a distribution strategy from dividing what is already one rank's share."""
    options = tf.data.Options()
    options.experimental_distribute.auto_shard_policy = tf.data.experimental.AutoShardPolicy.OFF
    return records.with_options(options)


def _records(plan: Mix, source: RecordSource, share: range, shard_seed: int | None) -> Any:
    description, pieces = source.description, list(source.pieces(share))
    if not description.features:
        raise TileAssetsError(f"{source.folder} has no records, so it has no features to parse.")
    for piece in pieces:
        _check_size(piece)
    runs = tf.data.Dataset.from_tensor_slices(
        (
            tf.constant([str(path) for path in prefetch(_local_file, pieces, 4)], tf.string),
            tf.constant([piece.start for piece in pieces], tf.int64),
            tf.constant([piece.stop for piece in pieces], tf.int64),
            # As data, since TensorFlow would read a constant path only once.
            tf.constant([str(source.description_path)] * len(pieces), tf.string),
        )
    )

    # A mix's dummies count too: before 2.20, TensorFlow crashes when it unbatches an empty tensor.
    features = [*description.features.values(), *plan.features.values()]
    is_dense, at_once = all(map(_is_dense, features)), 1
    if is_dense:
        values = sum(tf.TensorShape(f.shape).num_elements() for f in description.features.values())
        at_once = min(_PARSE_BYTES // values + 1, 256)

    def read(path: Any, start: Any, stop: Any, description_path: Any) -> Any:
        def checked(value: Any) -> Any:
            with tf.control_dependencies([_assert_not_rewritten(source, description_path)]):
                return tf.identity(value)

        def check_first(index: Any, records: Any) -> Any:
            return tf.cond(index == 0, lambda: checked(records), lambda: records)

        compression = (description.compression or "").upper()
        records = tf.data.TFRecordDataset(checked(path), compression).take(stop).skip(start)
        # The file opens at its first record and then stays as it is, so that is when to check.
        return records.batch(at_once).enumerate().map(_as_is(check_first)).unbatch()

    if shard_seed is None:
        examples = runs.flat_map(_as_is(read))
    else:
        runs = runs.shuffle(max(len(pieces), 1), seed=shard_seed)
        examples = runs.interleave(_as_is(read), cycle_length=_OPEN_SHARDS)

    @_as_is
    def parse(serialized: Any) -> Tensors:
        own = _parse(description.features, serialized)
        batch = tf.unstack(tf.shape(serialized))
        return own if plan.schedule is None else _fitted(plan, source, own, batch)

    return examples.batch(at_once).map(parse).unbatch() if is_dense else examples.map(parse)


def _local_file(piece: Piece) -> Path:
    try:
        return piece.path.local_copy()
    except (FileNotFoundError, ChangedError):
        raise rewritten(piece.path) from None


def _assert_not_rewritten(source: RecordSource, description_path: Any) -> Any:
    """Fail if the split is written again. A writer changes the description first."""
    if source.description_path.is_remote:
        return tf.no_op()
    is_same = tf.io.read_file(description_path) == source.stored_description
    return tf.debugging.Assert(is_same, [str(rewritten(source.folder))])


def _as_is(function: Any) -> Any:
    """Turn AutoGraph off for a function. Nothing here branches on a tensor."""
    return tf.autograph.experimental.do_not_convert(lambda *arguments: function(*arguments))


def _check_size(piece: Piece) -> None:
    """Raise now if a shard has the wrong size. TensorFlow's own error would come in mid-epoch."""
    if piece.path.status().size != piece.shard.bytes:
        deque(piece_frames(piece._replace(stop=piece.shard.records)), maxlen=0)


def _is_dense(feature: Feature) -> bool:
    return all(feature.shape)


def _dtype(feature: Feature) -> Any:
    return tf.string if feature.type == "bytes" else tf.as_dtype(feature.type)


def _parse(features: dict[str, Feature], examples: Any) -> Tensors:
    """Parse one example, or a batch of them if all features are dense."""
    specs = {}
    for name, feature in features.items():
        stored = _LIST_TYPES[STORED_AS[feature.type]]
        if feature.exact_key:
            specs[feature.exact_key] = tf.io.FixedLenFeature([], tf.string, default_value="")
        elif _is_dense(feature):
            specs[name] = tf.io.FixedLenFeature(feature.shape, stored)
        else:
            specs[name] = tf.io.FixedLenSequenceFeature([], stored, allow_missing=True)
        if not feature.is_fixed:
            specs[feature.shape_key or ""] = tf.io.FixedLenFeature([len(feature.shape)], tf.int64)
    parsed = tf.io.parse_example(examples, specs)

    tensors, batch = {}, [-1] * examples.shape.rank
    for name, feature in features.items():
        if feature.exact_key:
            values = tf.io.decode_raw(parsed[feature.exact_key], tf.float64)
        else:
            values = tf.cast(parsed[name], _dtype(feature))
        if feature.is_fixed:
            tensors[name] = tf.reshape(values, [*batch, *feature.shape])
        else:
            shaped = tf.reshape(values, parsed[feature.shape_key])
            tensors[name] = tf.ensure_shape(shaped, feature.shape)
    return tensors


def _mixed(schedule: Schedule, taken: list[int], parts: list[Any]) -> Any:
    quotas, keys = tf.constant(schedule.quotas[taken], tf.int64), tf.constant(schedule.keys)

    def turns(block: Any) -> Any:
        before, after = (quotas * end // max(schedule.blocks, 1) for end in (block, block + 1))
        ordered = tf.repeat(tf.range(len(parts), dtype=tf.int64), after - before)
        places = block * STRIDE + tf.range(tf.size(ordered, tf.int64))
        order = tf.argsort(tf.gather(keys, places % len(schedule.keys)), stable=True)
        return tf.gather(ordered, order)

    choices = tf.data.Dataset.range(schedule.blocks).map(_as_is(turns)).unbatch()
    return tf.data.Dataset.choose_from_datasets([part.repeat() for part in parts], choices)


def _fitted(plan: Mix, source: RecordSource, own: Tensors, batch: list[Any]) -> Tensors:
    fit, tensors = union.fit(source, plan.sources, plan.features), dict(own)
    for name, positions in fit.columns.items():
        padded = tf.concat([own[name], tf.zeros_like(own[name][..., :1])], axis=-1)
        tensors[name] = tf.gather(padded, positions, axis=-1)
    for name, feature in fit.dummies.items():
        tensors[name] = tf.zeros([*batch, *union.dummy_shape(feature)], _dtype(feature))
    tensors |= {name: tf.fill(batch, value) for name, value in fit.multipliers.items()}
    return {name: tensors[name] for name in plan.features}


def _chained(plan: Mix, renames: list[dict[str, str]], *parts: Tensors) -> Tensors:
    tensors: Tensors = {}
    for source, names, part in zip(plan.sources, renames, parts, strict=True):
        for name, value in part.items():
            if (first := tensors.setdefault(names[name], value)) is not value:
                check = tf.debugging.Assert(_is_same(first, value), [union.mismatch(source, name)])
                with tf.control_dependencies([check]):
                    tensors[names[name]] = tf.identity(first)
        tensors[union.multiplier(source)] = tf.constant(1.0)
    return {name: tensors[name] for name in plan.features}


def _is_same(first: Any, second: Any) -> Any:
    """Whether tensors have the same shape and bits, except for a zero's sign. NaN equals NaN."""
    if first.dtype.is_floating:
        first, second = (tf.where(each == 0, tf.zeros_like(each), each) for each in (first, second))
    return tf.io.serialize_tensor(first) == tf.io.serialize_tensor(second)


def _batched(records: Any, features: dict[str, Feature], size: int, drop_remainder: bool) -> Any:
    varying = [name for name, feature in features.items() if not feature.is_fixed]
    if not varying:
        return records.batch(size, drop_remainder=drop_remainder)

    def with_shapes(tensors: Tensors) -> Tensors:
        return tensors | {
            side_key(name, "shape", features): tf.shape(tensors[name], tf.int64) for name in varying
        }

    return records.map(_as_is(with_shapes)).padded_batch(size, drop_remainder=drop_remainder)
