"""The repo as users get it, and the commands that they install it with."""

import os
import shutil
import subprocess
from pathlib import Path

ROOT = Path(__file__).parents[2]
# Of a `make` that runs these tests, which would pass its own VENV and ARGS on.
MAKE_VARIABLES = {"MAKEFLAGS", "MFLAGS", "MAKELEVEL", "PYTHON", "VENV", "CONFIG", "ARGS"}


def attempt(*command, cwd=None, env=None):
    ours = {name: value for name, value in os.environ.items() if name not in MAKE_VARIABLES}
    # Compiling all of torch to bytecode would take most of an install's time.
    environment = ours | {"PIP_COMPILE": "0"} | (env or {})
    return subprocess.run([*map(str, command)], cwd=cwd, env=environment, capture_output=True, text=True)


def run(*command, **options):
    ran = attempt(*command, **options)
    assert ran.returncode == 0, ran.stdout + ran.stderr
    return ran.stdout


def commit_working_tree(folder):
    """As a repo of its own, so that edits which are not committed yet are tested too."""
    for name in run("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT).split("\0")[:-1]:
        if (ROOT / name).exists():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name, follow_symlinks=False)
    run("git", "init", cwd=folder)
    run("git", "add", ".", cwd=folder)
    run("git", "-c", "user.name=test", "-c", "user.email=test@example.com", "commit", "-m", "test", cwd=folder)
    return folder
