"""The manual's commands run, its links lead somewhere, and its reference is current."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests import needs
from tests.building import copy_output
from tests.needs import ROOT, SAMPLE
from tile_assets._src.tables.reference import reference

PAGES = {page.name: page for page in (*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md")))}
BLOCK = re.compile(r"^(<!-- not run: .+? -->\n)?```(\w+)\n(.*?)^```$", re.DOTALL | re.MULTILINE)
EXTRAS = {
    "loading.md": ("torch", "pyspark"),
    "tfrecord.md": ("tensorflow",),
    "experiments.md": ("lightgbm",),
    "graph-batches.md": ("jax", "torch", "torch_geometric"),
    "extending.md": ("jax", "lightgbm"),
    "scaling.md": ("pyspark",),
}
PROGRAMS = {"loading.md": "java", "scaling.md": "java", "reading.md": "dot"}


def blocks(name, *languages):
    return blocks_in(PAGES[name].read_text(), *languages)


def blocks_in(text, *languages):
    found = BLOCK.findall(text)
    return [
        (language, code) for excuse, language, code in found if language in languages and not excuse
    ]


def programs():
    """Each page's, and those of a released manual that no page starts with today."""
    today = {name: blocks(name, "sh", "python") for name in PAGES}
    yield from (pytest.param(name, steps, id=name) for name, steps in today.items() if steps)
    for path in sorted(ROOT.glob("tests/released/*_manual.json")):
        for name, listed in json.loads(path.read_text()).items():
            steps = [(language, "\n".join(lines)) for language, lines in listed]
            if not any(page[: len(steps)] == steps for page in today.values()):
                yield pytest.param(name, steps, id=f"{path.stem}/{name}")


@pytest.mark.slow
@pytest.mark.parametrize(("name", "program"), list(programs()))
def test_a_pages_commands_and_snippets_run_in_order(name, program, tmp_path, sample_out):
    for module in EXTRAS.get(name, ()):
        needs.extra(module)
    if name in PROGRAMS:
        needs.program(PROGRAMS[name])
    shutil.copytree(SAMPLE, tmp_path / "data/sample")
    copy_output(sample_out, tmp_path / "data/tables")
    steps = [
        f"exec({code!r})"
        if language == "python"
        else f"__import__('subprocess').run(['bash', '-ec', {code!r}], check=True)"
        for language, code in program
    ]
    (tmp_path / "page.py").write_text("if __name__ == '__main__':\n    " + "\n    ".join(steps))
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    environment = os.environ | {"PATH": path, "SPARK_LOCAL_IP": "127.0.0.1"}
    done = subprocess.run(
        [sys.executable, "page.py"], cwd=tmp_path, env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr[-3000:]


@pytest.mark.parametrize("name", PAGES)
def test_links_lead_to_files_and_headings(name):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", PAGES[name].read_text()):
        path = PAGES[name].parent / target if target else PAGES[name]
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [
                re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings
            ]


def test_the_table_reference_is_current():
    assert PAGES["tables.md"].read_text() == reference() + "\n", "run `make docs`"


@pytest.mark.slow
def test_the_python_reference_is_current():
    needs.extra("torch")
    from docs import write_api

    assert PAGES["api.md"].read_text() == write_api.reference() + "\n", "run `make docs`"


def test_the_readme_links_to_every_page():
    readme = PAGES["README.md"].read_text()
    paths = [page.relative_to(ROOT) for name, page in PAGES.items() if name != "README.md"]
    assert [path for path in paths if f"({path})" not in readme] == []
