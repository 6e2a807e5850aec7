"""The manual's commands run, its links lead somewhere, and its reference is current."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

from tests import needs
from tests.building import copy_output
from tests.needs import ROOT, SAMPLE
from tile_assets._src.tables.reference import reference

PAGES = {
    page.relative_to(ROOT).as_posix().removeprefix("docs/"): page
    for page in (*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/**/*.md")))
}
BLOCK = re.compile(r"^(<!-- not run: .+? -->\n)?```(\w+)\n(.*?)^```$", re.DOTALL | re.MULTILINE)
EXTRAS = {
    "baseline|tile-assets train": "lightgbm",
    "jax": "jax",
    "[sS]park": "pyspark",
    r"tfrecord\.dataset": "tensorflow",
    "torch": "torch",
    "to_pyg": "torch_geometric",
}
LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"
PROGRAMS = {"[sS]park": "java", r"\.svg": "dot"}


def blocks(name, *languages):
    return blocks_in(PAGES[name].read_text(), *languages)


def blocks_in(text, *languages):
    found = BLOCK.findall(text)
    return [
        (language, code) for excuse, language, code in found if language in languages and not excuse
    ]


def programs():
    """Each page's, and each released page's that has a block which today's manual lacks."""
    today = {name: blocks(name, "sh", "python") for name in PAGES}
    yield from (pytest.param(name, steps, id=name) for name, steps in today.items() if steps)
    known = {step for steps in today.values() for step in steps}
    for path in sorted(ROOT.glob("tests/released/*_manual.json")):
        for name, listed in json.loads(path.read_text()).items():
            steps = [(language, "\n".join(lines)) for language, lines in listed]
            if not known.issuperset(steps):
                yield pytest.param(None, steps, id=f"{path.stem}/{name}")


@pytest.mark.slow
@pytest.mark.parametrize(("name", "program"), list(programs()))
def test_a_pages_commands_and_snippets_run_in_order(name, program, tmp_path, sample_out):
    for table, require in ((EXTRAS, needs.extra), (PROGRAMS, needs.program)):
        for pattern, needed in table.items():
            if any(re.search(pattern, code) for _, code in program):
                require(needed)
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
    environment = os.environ | {"PATH": path, "GLOO_SOCKET_IFNAME": LOOPBACK}
    done = subprocess.run(
        [sys.executable, "page.py"], cwd=tmp_path, env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr[-3000:]
    for _, shown in blocks(name, "text") if name else ():
        assert shown in done.stdout


@pytest.mark.slow
def test_the_tour_draws_its_pictures_and_ends_with_a_submission(tmp_path):
    needs.extra("lightgbm")
    needs.program("dot")
    tour = nbformat.read(ROOT / "examples/tour.ipynb", 4)
    NotebookClient(tour, timeout=300, resources={"metadata": {"path": tmp_path}}).execute()
    shown = [each.get("data", {}) for cell in tour.cells for each in cell.get("outputs", ())]
    assert any("fusion" in each.get("image/svg+xml", "") for each in shown)
    assert any("svg" in each.get("text/html", "") for each in shown)
    ids = [line.partition(",")[0] for line in (tmp_path / "submission.csv").read_text().split()]
    expected = [f"tile:xla:{path.stem}" for path in SAMPLE.glob("tile/xla/test/*.npz")]
    assert sorted(ids[1:]) == sorted(expected)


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


def test_the_readme_links_to_every_guide_and_a_guide_to_every_reference():
    guides = "".join(page.read_text() for name, page in PAGES.items() if "/" not in name)
    readme = PAGES["README.md"].read_text()
    for name, page in PAGES.items():
        if "/" in name:
            assert f"({name})" in guides
        elif name != "README.md":
            assert f"({page.relative_to(ROOT)})" in readme
