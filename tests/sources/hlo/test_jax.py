"""Programs that today's JAX makes."""

import os
import subprocess
import sys
import warnings

import pytest

from tests import needs
from tests.building import build, status
from tests.invoking import invoke
from tile_assets import GraphBatches, TileAssetsError, hlo, scan

needs.extra("jax")
pytestmark = pytest.mark.slow

# In a process of its own, since other tests fork, and JAX's threads forbid that.
PROGRAMS = """
import sys, jax, jax.numpy as jnp
from jax import export, lax
from tile_assets import hlo

def convolution(x): return lax.conv(x[None, None], jnp.ones((2, 1, 3, 3)), (2, 1), "SAME")
def attention(x): return jax.nn.dot_product_attention(*[x.reshape(1, 4, 2, 8)] * 3, is_causal=True)
def scan(x): return lax.scan(lambda c, row: (c + row, c), x[0], x)
def cond(x): return lax.cond(x.sum() > 0, jnp.sin, jnp.cos, x)
def sort(x): return jnp.argsort(x)
def gather(x): return x[x[0].astype(int)]
def custom(x): return jnp.linalg.cholesky(x)
def dynamic(x): return jnp.tanh(x).sum(0)

x = jax.ShapeDtypeStruct((8, 8), "float32")
for f in (convolution, attention, scan, cond, sort, gather, custom):
    lowered = jax.jit(f).lower(x)
    for form in (lowered, lowered.compile()):
        module = hlo.from_jax(form).with_tiles([{"output_bounds": [8, 128]}])
        module.save(sys.argv[1], "tile_jax", "test")
shape = jax.ShapeDtypeStruct(export.symbolic_shape("n, 8"), "float32")
hlo.from_jax(jax.jit(dynamic).lower(shape)).save(sys.argv[1], "tile_jax", "test")
"""
EXPECTED = {
    "convolution": "convolution",
    "attention": "dot",
    "scan": "while",
    "cond": "conditional",
    "sort": "sort",
    "gather": "gather",
    "custom": "custom-call",
    "dynamic": "tanh",
}


def test_programs_import_from_python_and_from_a_dump_and_build(tmp_path, source, out):
    flags = f"--xla_dump_to={tmp_path}/dump --xla_dump_hlo_as_text --xla_dump_hlo_as_proto"
    environment = os.environ | {"XLA_FLAGS": flags, "JAX_PLATFORMS": "cpu"}
    subprocess.run([sys.executable, "-c", PROGRAMS, source], env=environment, check=True)
    place = ("--to", source, "--collection", "layout_jax_dump", "--split", "train")
    assert "other files" in invoke("import", tmp_path / "dump", *place)
    build(source, out, collections=["tile_jax", "layout_jax_dump"])

    for collection, names in (
        ("tile_jax", list(EXPECTED)),
        ("layout_jax_dump", list(EXPECTED)[:-1]),
    ):
        assert "conventional_graphs" not in status(out)["collections"][collection]["warnings"]
        nodes = (
            scan("node", collection=collection, out=out).select("file_id", "node_opcode").collect()
        )
        found = {(name.split("_")[1], opcode) for name, opcode in nodes.rows()}
        assert found >= {(name, EXPECTED[name]) for name in names}
        assert nodes["file_id"].n_unique() >= 2 * 7
    (batch,) = GraphBatches("test", "tile_jax", out, graphs=99, configs=1)
    # The dynamic program has no configs, so its row is padding.
    assert sorted(batch["config_feat"][:, 0, 8:10].tolist()) == [[0, 0]] + [[8, 128]] * 14

    for text in tmp_path.glob("dump/*before_optimizations.txt"):
        with warnings.catch_warnings(action="ignore"):
            (ours,), (theirs,) = hlo.read(text), hlo.read(text.with_suffix(".hlo.pb"))
        for key, array in ours.arrays.items():
            assert (array == theirs.arrays[key]).all()


def test_what_is_no_lowered_program_is_refused():
    with pytest.raises(TileAssetsError, match=r"got a builtin.*\.lower\("):
        hlo.from_jax(len)
