"""The package as users get it: installed into an environment of its own, away from the checkout."""

import shutil
import site
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from tests.server.serving import Server, write_shape

ROOT = Path(__file__).parents[2]


def run(*command, cwd):
    done = subprocess.run(list(map(str, command)), cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree, committed to a new repository: git's ignore rules apply, and uncommitted work counts."""
    folder = tmp_path_factory.mktemp("repository")
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, folder)
    shutil.copytree(ROOT / "worker", folder / "worker")
    run("git", "init", cwd=folder)
    run("git", "add", ".", cwd=folder)
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false"]
    run("git", *identity, "commit", "-m", "Snapshot", cwd=folder)
    return folder


def wheel(repository, folder):
    run(sys.executable, "-m", "build", "--no-isolation", "--outdir", folder, repository, cwd=folder)
    return next(folder.glob("*.whl"))


def git_url(repository, folder):
    return f"git+{repository.as_uri()}"


@pytest.mark.parametrize("source", [wheel, pytest.param(git_url, marks=pytest.mark.full)])
def test_an_installed_package_serves(source, repository, tmp_path):
    home = tmp_path / "environment"
    venv.create(home, symlinks=True)
    # Plain paths lend the dependencies without running their .pth files, one of which points at the checkout.
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": home}))
    (packages / "dependencies.pth").write_text("\n".join(site.getsitepackages()))
    python = home / "bin" / "python"
    options = ["--no-index", "--no-deps", "--no-build-isolation", "--ignore-installed"]
    run(python, "-I", "-m", "pip", "install", *options, source(repository, tmp_path), cwd=tmp_path)
    found = run(python, "-I", "-c", "import fusegraph; print(fusegraph.__file__)", cwd=tmp_path)
    assert Path(found.strip()).is_relative_to(packages)

    arguments = [write_shape(tmp_path / "model"), "--set=model.weights=Random", "--set=gpu.count=0"]
    with Server(tmp_path, *arguments, command=[home / "bin" / "fusegraph"], env={"PYTHONPATH": ""}) as server:
        assert server.ready().complete(max_tokens=5, ignore_eos=True).json()["usage"]["completion_tokens"] == 5
