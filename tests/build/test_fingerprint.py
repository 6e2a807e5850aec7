"""What counts as an edit of a feature, by its fingerprint alone."""

import os
import subprocess
import sys
import textwrap

import pytest

import tile_assets as ta
from tile_assets._src.build.fingerprint import changed_names, fingerprint_of

IMPORTS = """
import collections, dataclasses, enum, functools, logging, pathlib, re, threading, typing
import numpy as np, polars as pl
from dataclasses import dataclass, field
def around(f): return f
"""
EDITS = {
    "K = pl.col('a') * N": "K",
    "K = pl.col('a').map_batches(lambda s: s * N)": "K",
    "def g(x): return N\nK = [pl.col('a').map_elements(g)]": "K",
    "K = pl.col('a').rolling_map(lambda s: N, 2)": "K",
    "K = pl.DataFrame({'a': ['x', 'y'], 'b': [0, N]})": "K",
    "K = pl.LazyFrame({'a': ['x', 'y'], 'b': [0, N]})": "K",
    "K = pl.col('a').is_in({'add', 'dot', 'exp', 'log', 'a' * N})": "K",
    "from scipy import stats\nK = stats.norm(N)": "K",
    "K = np.float32(N)": "K",
    "K = np.zeros(5000); K[2500] = N": "K",
    "K = np.array(['a', N], object)": "K",
    "K = range(N)": "K",
    "K = [0, N]": "K",
    "K = {'add', 'dot', 'exp', N}": "K",
    "K = {'a': {'b': [N]}}": "K",
    "K = collections.defaultdict(lambda: N)": "K",
    "K = collections.OrderedDict(a=N)": "K",
    "K = collections.namedtuple('K', 'a')(N)": "K",
    "K = re.compile('a' * N)": "K",
    "K = [threading.Lock(), logging.getLogger(), N]": "K",
    "K = [N]; K.append(K)": "K",
    "K = np.random.default_rng(N)": "K",
    "K = [pl.Int8, pl.Int16][N - 1]": "K",
    "K = pl.List([pl.Int8, pl.Int16][N - 1])": "K",
    "K = [np.log, np.sqrt][N - 1]": "K",
    "K = [np.mean, np.median][N - 1]": "K",
    "K = functools.partial(max, N)": "K",
    "def g(): return N\nK = functools.partial(g)": "K",
    "@dataclasses.dataclass\nclass C:\n  a: int = 0\nK = C(N)": "K.a",
    "@dataclasses.dataclass(slots=True)\nclass C:\n  a: int\nK = C(N)": "K.a",
    "C = dataclasses.make_dataclass('C', [('a', int)])\nK = C(N)": "K",
    "@dataclass\nclass C:\n  a: int = field(default_factory=lambda: N)": "C()",
    "class C(enum.Enum):\n  A = N": "C.A",
    "class C:\n  A = N": "C.A",
    "class C:\n  def g(self): return N\nK = C()": "K.g()",
    "class C:\n  def g(self): return N\nK = C().g": "K()",
    "class B:\n  def g(self): return N\nclass C(B): pass": "C().g()",
    "class C:\n  @staticmethod\n  def g(): return N": "C.g()",
    "class C:\n  @classmethod\n  def g(cls): return N": "C.g()",
    "class C:\n  @property\n  def g(self): return N": "C().g",
    "class C:\n  @functools.cached_property\n  def g(self): return N": "C().g",
    "class C:\n  def __call__(self): return N\nK = C()": "K()",
    "@functools.cache\ndef g(): return N": "g()",
    "@np.vectorize\ndef g(x): return N": "g(1)",
    "@functools.singledispatch\ndef g(x): pass\n@g.register(int)\ndef _(x): return N": "g(1)",
    "def plain(f): return lambda: f()\n@plain\ndef g(): return N": "g()",
    "def make(k): return lambda: k\ng, h = make(N), make(3 - N)": "g() - h()",
    "def g(k=[N]): return k": "g()",
    "def g(*, k={'a': N}): return k": "g()",
    "def g(k): return g(k - 1) if k else N": "g(1)",
    "def around(f): return functools.wraps(f)(lambda node: f(node) * N)": "0",
    "def around(f):\n  def mine(node): return f(node)\n  return mine": "N",
}


def source_of(edit, number):
    return f"{IMPORTS}{edit}\n@around\ndef mine(node): return {EDITS[edit]}".replace(
        "N", str(number)
    )


def fingerprint(source, **names):
    names = {"__name__": "__main__"} | names
    exec(textwrap.dedent(source), names)
    return fingerprint_of(ta.feature(per="graph")(names["mine"]))


@pytest.mark.parametrize("edit", EDITS)
def test_an_edit_changes_the_fingerprint_and_moving_the_code_does_not(edit):
    first = fingerprint(source_of(edit, 1))
    assert first == fingerprint("# A comment.\n\n" + source_of(edit, 1))
    assert changed_names(first, fingerprint(source_of(edit, 2)))


@pytest.mark.slow
def test_fingerprints_are_the_same_in_every_process():
    script = (
        "from tests.build.test_fingerprint import *\n"
        "for edit in EDITS: print(fingerprint(source_of(edit, 1)))"
    )
    first, second = (
        subprocess.check_output(
            [sys.executable, "-c", script], env=os.environ | {"PYTHONHASHSEED": seed}
        ).splitlines()
        for seed in "12"
    )
    assert first == second
    assert len(first) == len(EDITS)


def test_formatting_and_docstrings_are_no_edit():
    short = """
        def mine(node):
            try: rows = node.select(a=1, b=[n for n in "ab"])
            except ValueError: pass
            if rows: return rows
    """
    long = """
        def mine(
            node,
        ):
            'A docstring.'
            try:
                rows = node.select(  # A comment.
                    a=1,
                    b=[n for n in 'ab'],
                )
            except ValueError:
                pass

            if rows:
                return rows
    """
    assert fingerprint(short) == fingerprint(long)


@pytest.mark.parametrize(
    ("top", "body"),
    [
        ("import kit.parts", "return kit.parts.size()"),
        ("from kit import parts as p", "return getattr(p, 'size')()"),
        ("from kit.parts import size", "return size()"),
        ("", "import kit.parts; return kit.parts.size()"),
        ("", "from kit.parts import LIMIT as x; return x"),
        ("", "from kit import parts; return parts.LIMIT"),
        ("", "from kit.lazy import size; return size()"),
    ],
)
def test_the_users_other_modules_are_followed(tmp_path, monkeypatch, top, body):
    def with_limit(limit, unused=0):
        text = f"LIMIT = [{limit}]\nUNUSED = {unused}\ndef size(): return LIMIT"
        (tmp_path / "kit/parts.py").write_text(text)
        try:
            return fingerprint(f"{top}\ndef mine(node): {body}")
        finally:
            for name in [name for name in sys.modules if name.partition(".")[0] == "kit"]:
                del sys.modules[name]

    (tmp_path / "kit").mkdir()
    (tmp_path / "kit/lazy.py").write_text("def size():\n from . import parts\n return parts.size()")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    assert with_limit(1) == with_limit(1, unused=1)
    assert changed_names(with_limit(1), with_limit(2)) == ["LIMIT"]


@pytest.mark.parametrize(
    ("top", "body"),
    [
        ("", "open('data/w.csv')"),
        ("", "pl.read_csv(pathlib.Path(__file__).parent / 'data' / 'w.csv')"),
        ("DATA = pathlib.Path(__file__).parent / 'data'", "DATA / 'w.csv'"),
        ("W = pl.scan_csv('data/w.csv')", "W"),
    ],
)
def test_a_data_file_counts_by_its_content_wherever_the_project_is(
    tmp_path, monkeypatch, top, body
):
    def in_folder(name, content):
        (tmp_path / name / "data").mkdir(parents=True)
        (tmp_path / name / "data/w.csv").write_text(f"w\n{content}")
        monkeypatch.chdir(tmp_path / name)
        source = f"{IMPORTS}{top}\ndef mine(node): return {body}"
        return fingerprint(source, __file__=str(tmp_path / name / "project.py"))

    first = in_folder("here", 1)
    assert first == in_folder("there", 1)
    (changed,) = changed_names(first, in_folder("edited", 2))
    assert changed.endswith("w.csv")
