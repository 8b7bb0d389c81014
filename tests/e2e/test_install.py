"""Installed outside the checkout, the package serves, and shadows nobody."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.load import assert_greedy
from tests.support.server import Server

ROOT = Path(__file__).parents[2]


def run(*command, cwd=None):
    ran = subprocess.run([*map(str, command)], cwd=cwd, capture_output=True, text=True)
    assert ran.returncode == 0, ran.stdout + ran.stderr
    return ran.stdout


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree as a commit of its own, so that edits which are not committed yet are tested too."""
    folder = tmp_path_factory.mktemp("repository")
    for name in run("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT).split("\0")[:-1]:
        if (ROOT / name).exists():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name, follow_symlinks=False)
    run("git", "init", cwd=folder)
    run("git", "add", ".", cwd=folder)
    run("git", "-c", "user.name=test", "-c", "user.email=test@example.com", "commit", "-m", "test", cwd=folder)
    return folder


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_copy_serves(repository, tiny_model, tmp_path, source):
    requirement, target = f"git+{repository.as_uri()}", tmp_path / "site"
    if source == "wheel":
        run(sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path, repository, cwd=tmp_path)
        (requirement,) = tmp_path.glob("*.whl")
    run(sys.executable, "-m", "pip", "install", "--no-deps", "--no-build-isolation", "--target", target, requirement)
    assert {path.name.partition("-")[0] for path in target.iterdir()} == {"bin", "rankguard"}

    environment = {"PYTHONPATH": str(target)}
    code = "import rankguard.supervisor.keeper.local as module; print(module.__file__)"
    found = subprocess.check_output([sys.executable, "-c", code], env=os.environ | environment, cwd=tmp_path, text=True)
    assert found.startswith(str(target))
    command = [target / "bin" / "rankguard"]
    with Server(tiny_model, "-tp", 2, "--dtype", "float32", env=environment, command=command, cwd=tmp_path) as server:
        assert_greedy(tiny_model, [5, 6, 7], server.complete([5, 6, 7], 20))
        assert "<html" in server.client.get("/dashboard").text
