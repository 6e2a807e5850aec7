"""Choose the layouts of a JAX program's operands, with a model that learns from your own timings.

    python examples/autotune.py

It times small programs on this CPU in every layout, trains the baseline on those times, and then
chooses layouts for a size that it has not seen. It needs the `jax` and `model` extras.
"""

import tempfile
import time
from collections.abc import Callable
from itertools import permutations, product
from pathlib import Path

import click
import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.layout import Format, Layout

import tile_assets as ta
from tile_assets import hlo

COLLECTION = "layout_my_own"
Shapes = list[tuple[int, ...]]
Order = tuple[int, ...]
"""An operand's dimensions, from major to minor as in JAX. The default is 0, 1, 2 and so on."""

PROGRAMS: dict[str, tuple[Callable, Callable[[int], Shapes]]] = {
    "dense": (lambda x, w: jnp.tanh(x @ w), lambda n: [(n, 2 * n), (2 * n, 48)]),
    "gradient": (lambda x, g: jnp.einsum("bi,bo->io", x, g), lambda n: [(2 * n, n), (2 * n, 48)]),
    "column_sums": (lambda x: jnp.max(x, axis=0) + jnp.sum(x, axis=0), lambda n: [(3 * n, n)]),
    "transposed_sum": (lambda x, y: x.T + y, lambda n: [(n, 2 * n), (2 * n, n)]),
    "heads": (lambda x: jnp.transpose(x, (1, 0, 2)) * 2, lambda n: [(n // 2, 16, n // 4)]),
}


def candidates(shapes: Shapes) -> list[tuple[Order, ...]]:
    """Every way to lay out the operands. The default comes first."""
    return list(product(*(permutations(range(len(shape))) for shape in shapes)))


def module_of(function: Callable, shapes: Shapes, runtimes: np.ndarray | None = None) -> hlo.Module:
    module = hlo.from_jax(jax.jit(function).lower(*map(jnp.ones, shapes)))
    layouts = [
        {node: [order[::-1]] for node, order in zip(module.parameters, orders, strict=True)}
        for orders in candidates(shapes)
    ]
    return module.with_layouts(layouts, runtimes)


def measure(function: Callable, shapes: Shapes, repeats: int, calls: int) -> np.ndarray:
    """Return nanoseconds, with a row for each candidate. They take turns, so drift hits all."""
    sharding, runs = jax.sharding.SingleDeviceSharding(jax.devices("cpu")[0]), []
    for orders in candidates(shapes):
        formats = [Format(Layout(order), sharding) for order in orders]
        operands = [
            jax.device_put(np.ones(s, "f4"), f) for s, f in zip(shapes, formats, strict=True)
        ]
        runs.append((jax.jit(function, in_shardings=formats).lower(*operands).compile(), operands))
    times = np.zeros((len(runs), repeats, calls))
    for repeat, (at, (compiled, operands)), call in product(
        range(repeats), enumerate(runs), range(calls)
    ):
        started = time.perf_counter_ns()
        compiled(*operands).block_until_ready()
        times[at, repeat, call] = time.perf_counter_ns() - started
    return np.median(times, axis=2)


@click.command(help=__doc__.splitlines()[0])
@click.option(
    "--size", "sizes", default=[192, 320, 448, 640, 896], multiple=True, help="To train on."
)
@click.option("--unseen", default=768, help="The size to choose layouts for.")
@click.option("--calls", default=100, help="Each measurement is the median of this many calls.")
def main(sizes: list[int], unseen: int, calls: int) -> None:
    with tempfile.TemporaryDirectory() as folder:
        source, out = Path(folder, "npz"), Path(folder, "tables")
        for (name, (function, shapes_of)), size in product(PROGRAMS.items(), sizes):
            shapes = shapes_of(size)
            module = module_of(function, shapes, measure(function, shapes, 5, calls))
            module.save(source, COLLECTION, "train", file_id=f"{name}_{size}", program=name)
        ta.Project(source, out, collections=[COLLECTION], splits=["train"]).build()
        model = ta.baseline.train(COLLECTION, out, params={"min_data_in_leaf": 5})

    print(f"{'Program':16}{'Chosen layouts':20}{'Speed-up':>10}{'Best possible':>15}{'Noise':>8}")
    for name, (function, shapes_of) in PROGRAMS.items():
        shapes = shapes_of(unseen)
        chosen = model.predict_module(module_of(function, shapes)).argmin()
        times = measure(function, shapes, 9, calls)
        speedups = np.median(times[0]) / np.median(times, axis=1)
        # How far the default's and the chosen one's own measurements are from their medians.
        noise = np.median(np.abs(times / np.median(times, axis=1, keepdims=True) - 1)[[0, chosen]])
        layouts = " ".join("".join(map(str, order)) for order in candidates(shapes)[chosen])
        print(f"{name:16}{layouts:20}{speedups[chosen]:10.2f}{speedups.max():15.2f}{noise:8.1%}")


if __name__ == "__main__":
    main()
