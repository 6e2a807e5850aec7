"""The package as others get it: from a wheel or a git URL, outside the checkout."""

import shutil
import site
import subprocess
import sys
import tomllib
from importlib.metadata import metadata

import pytest
from packaging.specifiers import SpecifierSet

from tests.needs import ROOT, program

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("way", ["wheel", "git"])
def test_an_install_makes_and_builds_a_sample_in_an_empty_folder(tmp_path, way):
    def call(*arguments, cwd=tmp_path):
        done = subprocess.run(arguments, cwd=cwd, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    project = tmp_path / "project"
    shutil.copytree(
        ROOT / "tile_assets", project / "tile_assets", ignore=shutil.ignore_patterns("__pycache__")
    )
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, project)
    if way == "wheel":
        call(sys.executable, "-m", "build", "--no-isolation", "--outdir", "dist", project)
        (wanted,) = tmp_path.glob("dist/*.whl")
    else:
        git = (program("git"), "-c", "user.name=test", "-c", "user.email=test@example.org")
        for step in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "test"]):
            call(*git, *step, cwd=project)
        wanted = f"git+{project.as_uri()}"

    # The dependencies are borrowed from this environment, whose editable install is not seen.
    call(sys.executable, "-m", "venv", "--without-pip", "env")
    packages = next(tmp_path.glob("env/lib/*/site-packages"))
    (packages / "borrowed.pth").write_text("\n".join(site.getsitepackages()))
    call(
        "env/bin/python",
        "-m",
        "pip",
        "install",
        "--no-deps",
        "--no-build-isolation",
        "--ignore-installed",
        wanted,
    )
    shutil.rmtree(project)
    assert (packages / "tile_assets" / "py.typed").exists()

    (empty := tmp_path / "empty").mkdir()
    installed = tmp_path / "env/bin/tile-assets"
    call(installed, "sample", "data/sample", cwd=empty)
    assert "tile_xla/training" in call(installed, "build", "--collection", "tile_xla", cwd=empty)
    call(installed, "report", cwd=empty)
    assert "synthetic" in (empty / "data/tables/report.html").read_text()


def test_every_python_that_is_admitted_is_one_that_dagster_supports():
    ours = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["requires-python"]
    versions = [f"3.{minor}" for minor in range(30)]
    admitted = set(SpecifierSet(ours).filter(versions))
    assert admitted <= set(SpecifierSet(metadata("dagster")["Requires-Python"]).filter(versions))
    workflow = (ROOT / ".github/workflows/ci.yml").read_text()
    assert f'["{min(admitted)}", "{max(admitted)}"]' in workflow
