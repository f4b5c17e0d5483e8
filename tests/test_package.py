"""What a user gets from pip. Nothing here needs a network."""

import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
# Each folder of the checkout, and where it goes in the package.
FOLDERS = {"fusedfp8": "fusedfp8", **{name: f"fusedfp8/{name}" for name in ("templates", "prologues", "epilogues")}}
OFFLINE = ["--no-deps", "--no-build-isolation", "--no-index", "--no-cache-dir", "--disable-pip-version-check"]
RUN_SCRIPT = (
    "import runpy, sys, fusedfp8; print(fusedfp8.__file__); runpy.run_path(sys.argv.pop(1), run_name='__main__')"
)


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, timeout=300, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def pip(action, *arguments):
    run(sys.executable, "-m", "pip", action, *OFFLINE, *arguments)


def copy_of_checkout(folder):
    """A build in the checkout itself would litter it, and could pick up an earlier build's files."""
    for name in (*FOLDERS, "tests", "examples"):
        shutil.copytree(ROOT / name, folder / name, symlinks=True, ignore=shutil.ignore_patterns("__pycache__"))
    for file in ROOT.glob("[!.]*"):
        if file.is_file():
            shutil.copy(file, folder)
    return folder


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    pip("wheel", "--wheel-dir", folder, copy_of_checkout(folder / "checkout"))
    return next(folder.glob("*.whl"))


@pytest.fixture
def git_url(tmp_path):
    if not shutil.which("git"):
        pytest.skip("needs git")
    folder = copy_of_checkout(tmp_path / "repository")
    # Neither the user's own settings nor the variables of a running git hook may apply.
    environment = {"PATH": os.environ["PATH"], "GIT_CONFIG_NOSYSTEM": "1"}
    author = "-c", "user.name=test", "-c", "user.email=test@example.com"
    for step in (["init"], ["add", "."], ["commit", "-m", "All"]):
        run("git", *author, *step, cwd=folder, env=environment)
    return f"git+{folder.as_uri()}"


def test_the_wheel_holds_every_source_file_and_nothing_else(wheel):
    expected = {
        f"{inside}/{Path(parent, file).relative_to(ROOT / outside)}"
        for outside, inside in FOLDERS.items()
        for parent, _, files in os.walk(ROOT / outside)  # which does not follow the symlinks
        for file in files
        if "__pycache__" not in parent and not file.startswith(".")
    } | {"fusedfp8_plugins.py"}
    assert {"fusedfp8/py.typed", "fusedfp8/templates/gemm/kernel.cuh", "fusedfp8/epilogues/bias.py"} <= expected
    with zipfile.ZipFile(wheel) as archive:
        assert {name for name in archive.namelist() if ".dist-info/" not in name} == expected
    assert wheel.name.endswith("-py3-none-any.whl")


@pytest.mark.parametrize("origin", ["wheel", pytest.param("git_url", marks=pytest.mark.slow)])
def test_an_install_runs_the_demo_outside_the_checkout(request, tmp_path, origin):
    target = tmp_path / "site"
    pip("install", "--target", target, request.getfixturevalue(origin))
    path = os.pathsep.join(filter(None, [str(target), os.environ.get("PYTHONPATH")]))
    # With no GPU the demo always compiles, so it needs every template.
    environment = os.environ | {"PYTHONPATH": path, "CUDA_VISIBLE_DEVICES": ""}
    out = run(sys.executable, "-c", RUN_SCRIPT, target / "bin" / "fusedfp8", "demo", cwd=tmp_path, env=environment)
    assert out.startswith(str(target / "fusedfp8"))
    assert "Relative error" in out and "Compiled the SM90 kernel" in out
