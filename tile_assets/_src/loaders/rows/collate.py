"""Makes a batch from a window's rows: pads, reshapes and transforms each output."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from itertools import takewhile
from typing import Any

import numpy as np

from tile_assets._src.errors import TileAssetsError
from tile_assets._src.loaders.batch_transforms import MinMax, SignedLog, Standardize
from tile_assets._src.loaders.rows import lists
from tile_assets._src.loaders.rows.outputs import (
    ArrowOutput,
    BatchOutput,
    DenseOutput,
    check_outputs,
    chosen_dtype,
)
from tile_assets._src.loaders.rows.window_rows import WindowRows
from tile_assets._src.loaders.source import Batch
from tile_assets._src.loaders.units import Step
from tile_assets._src.utils.numbers import FLOAT32, Array, DType, assign

Transform = Callable[[Array], Array]
Transforms = Mapping[str, Transform | Sequence[Transform]]
Axes = Mapping[str, Sequence[int]]

GROUP_SIZES = "group_sizes"


def as_list(transforms: Transform | Sequence[Transform]) -> list[Transform]:
    listed = list(transforms) if isinstance(transforms, list | tuple) else [transforms]
    for transform in listed:
        if not callable(transform) or isinstance(transform, type):
            raise TileAssetsError(
                f"{transform!r} is not a transform. Pass a function of one array, or an instance "
                "such as tile_assets.transforms.SignedLog()."
            )
    return listed  # type: ignore[return-value]


class Collator:
    def __init__(
        self,
        outputs: Sequence[BatchOutput],
        *,
        dtype: Any,
        shape: Axes,
        axes: Axes,
        pad_value: float | str | bytes,
        transforms: Transforms,
        grouped: bool,
    ) -> None:
        names = dict.fromkeys(output.name for output in outputs)
        for argument, given in (("shape", shape), ("axes", axes), ("transforms", transforms)):
            if not isinstance(given, Mapping):
                raise TileAssetsError(
                    f"{argument} must say which output it is for: "
                    f"{argument}={{{outputs[0].name!r}: ...}}."
                )
            check_outputs(argument, given, names)
        self._shape, self._axes, self._pad_value = dict(shape), dict(axes), pad_value
        self._transforms = {name: as_list(each) for name, each in transforms.items()}
        self._chosen = {name: chosen_dtype(dtype, name) for name in transforms}
        self._early: dict[str, list[Transform]] = {}
        self.outputs = [self._staged(output) for output in outputs]
        added = [GROUP_SIZES] * grouped
        for output in outputs:
            if isinstance(output, DenseOutput):
                self._arranged(output.name, np.empty((0, *output.shape)))
            elif output.name in shape or output.name in axes:
                raise TileAssetsError(
                    f"The output {output.name!r} has no fixed shape to change. "
                    "Take it out of shape and axes, or out of pad."
                )
            else:
                if output.dtype is not None:
                    if np.array(pad_value).dtype.kind not in "biuf":
                        raise TileAssetsError(
                            f"pad_value is {pad_value!r}, and {output.name!r} holds numbers. "
                            "Pass a number."
                        )
                    assign(np.array([pad_value]), np.empty(1, output.dtype), "pad_value")
                added += _length_names(output)
        for name in added:
            if name in names:
                raise TileAssetsError(
                    f"A batch has its own {name!r}. Give that output another name in columns."
                )

    def _staged(self, output: BatchOutput) -> BatchOutput:
        """Order an output's steps.

        Scaling and logs come before a cast to float16, so large values fit.
        """
        transforms = self._transforms.get(output.name, [])
        early = list(
            takewhile(lambda t: isinstance(t, MinMax | Standardize | SignedLog), transforms)
        )
        if not early or output.dtype != np.float16:
            return output
        self._early[output.name], self._transforms[output.name] = early, transforms[len(early) :]
        return replace(output, dtype=FLOAT32)

    def batch(self, held: WindowRows, step: Step) -> Batch:
        batch = {}
        for output, rows in zip(self.outputs, held.take(step.positions), strict=True):
            name = output.name
            if isinstance(output, DenseOutput):
                batch[name] = self._arranged(name, rows.reshape(len(rows), *output.shape))
            elif not lists.is_list(output.type):
                batch[name] = lists.objects(rows)
            else:
                column = output.sources[0].name
                batch[name], lengths = lists.padded(rows, output.dtype, self._pad_value, column)
                batch.update(zip(_length_names(output), lengths, strict=True))
            if name in self._transforms:
                batch[name] = self._transformed(output, batch[name])
        if step.group_sizes is not None:
            batch[GROUP_SIZES] = step.group_sizes
        return batch

    def _arranged(self, name: str, values: Array) -> Array:
        if name in self._shape:
            try:
                row = np.broadcast_to(0, values.shape[1:]).reshape(self._shape[name])
            except (TypeError, ValueError):
                raise TileAssetsError(
                    f"A row of {name!r} has the shape {values.shape[1:]}, which cannot become "
                    f"{self._shape[name]}. Give the shape of one row, without the batch axis."
                ) from None
            values = values.reshape(len(values), *row.shape)
        if name in self._axes:
            axes, count = self._axes[name], values.ndim - 1
            if np.ndim(axes) != 1 or sorted(axes) != list(range(count)):
                raise TileAssetsError(
                    f"axes {axes} for {name!r} is not an order of {tuple(range(count))}. "
                    "Number the axes of one row, without the batch axis."
                )
            values = np.ascontiguousarray(values.transpose(0, *(axis + 1 for axis in axes)))
        return values

    def _transformed(self, output: BatchOutput, values: Array) -> Array:
        if early := self._early.get(output.name):
            for transform in early:
                values = transform(values)
            values = _cast(output, values, np.dtype("float16"))
        chosen = None if output.dtype is None else self._chosen[output.name]
        for transform in self._transforms[output.name]:
            before, result = values, transform(values)
            values = np.asarray(result)
            if values.shape[:1] != before.shape[:1]:
                raise TileAssetsError(
                    f"A transform of {output.name!r} was given {len(before):,} rows and returned "
                    f"{'None' if result is None else f'the shape {values.shape}'}. "
                    "It must return an array with as many rows."
                )
            if chosen is not None and values.dtype.kind in "biuf":
                values = _cast(output, values, chosen)
            elif values.dtype == np.float64 and before.dtype != np.float64:
                values = _cast(output, values, FLOAT32)
        return np.ascontiguousarray(values)


def _cast(output: BatchOutput, values: Array, dtype: DType) -> Array:
    if values.dtype == dtype:
        return values
    result = np.empty(values.shape, dtype)
    try:
        assign(values, result, f"After its transform, output {output.name!r}")
    except TileAssetsError:
        if values.shape[1:] == (len(output.sources),):
            for index, source in enumerate(output.sources):
                what = f"After its transform, column {source.name!r}"
                assign(values[:, index], result[:, index], what)
        raise
    return result


def _length_names(output: ArrowOutput) -> list[str]:
    depth = len(lists.levels(output.type)) - 1
    return [f"{output.name}_lengths{f'_{level}' if level else ''}" for level in range(depth)]
