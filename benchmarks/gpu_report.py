"""Runs the GPU tests and benchmarks in 10 minutes, on a host with no network, and writes one report.

    make gpu-report [WHEELS=FOLDER]

It uses the Python that runs it and the packages that this has, and needs only the standard library itself.
"""

import argparse
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[1]
PYTHON = [sys.executable, "-u"]
PYTEST = [*PYTHON, "-m", "pytest", "-m", "gpu", "-v", "-s", "--tb=short", "-p", "no:cacheprovider"]
KERNELS, SERVING = "tests/gpu/test_kernels.py", "tests/gpu/test_serving.py"
SANITIZER = ["compute-sanitizer", "--error-exitcode", "1"]
# The whole benchmark takes longer than this report may.
BENCHMARK = ["--parts", "llama", "--measures", "one", "prompts", "many", "kill", "--", "--kernel-tuning-seconds", "20"]
LIST_PACKAGES = """
import importlib.metadata as metadata, re, sys, tomllib
wanted = tomllib.load(open("pyproject.toml", "rb"))["project"]["dependencies"]
names = [re.match(r"[\\w-]+", each)[0] for each in wanted]
names += ["httpx", "hypothesis", "pytest", "pytest-timeout", "transformers"]
versions = {name: next((each.version for each in metadata.distributions(name=name)), "MISSING") for name in names}
print("Python", sys.version, *(f"\\n{name} {version}" for name, version in versions.items()))
sys.exit("MISSING" in versions.values())
"""


class Stage(NamedTuple):
    name: str
    seconds: float  # It also gets what the stages before it left unused.
    command: list[str]
    environment: dict[str, str] = {}  # noqa: RUF012


STAGES = [
    Stage("card", 5, ["nvidia-smi"]),
    Stage("packages", 5, [*PYTHON, "-c", LIST_PACKAGES]),
    Stage("survey", 40, [*PYTEST, KERNELS, "-k", "outlives"]),
    Stage("kernels against their references", 110, [*PYTEST, KERNELS, "-k", "test_check"]),
    Stage("one rank through faults", 90, [*PYTEST, SERVING, "-k", "not two_ranks"]),
    Stage("benchmark", 140, [*PYTHON, "-m", "benchmarks.gpu", *BENCHMARK]),
    Stage("each kernel's tiles", 80, [*PYTHON, "-m", "benchmarks.gpu_kernels"]),
    Stage(
        "compute-sanitizer",
        45,
        [*SANITIZER, *PYTHON, "-m", "benchmarks.gpu_kernels", "--small"],
        {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"},  # Or a stray access would land inside torch's own pool.
    ),
    # Last, since it kills NCCL kernels that are spinning.
    Stage("two ranks on one card", 65, [*PYTEST, SERVING, "-k", "two_ranks"]),
]


def run_stages(stages, report, environment):
    """Whether all passed. The report is written after each, so it is there whatever becomes of the host."""
    rows, sections, deadline = [], [], time.monotonic()
    for stage in stages:
        began, deadline = time.monotonic(), deadline + stage.seconds
        outcome, output = _run(stage, deadline - began, environment)
        rows.append(f"| {stage.name} | {outcome} | {time.monotonic() - began:.0f} |")
        print(rows[-1], flush=True)
        sections += ["", f"## {stage.name}", "", *(f"    {line}" for line in output.splitlines())]
        table = ["# GPU report", "", "| stage | outcome | seconds |", "| --- | --- | --- |", *rows]
        report.write_text("\n".join([*table, *sections, ""]))
    return all("| passed |" in row for row in rows)


def _run(stage, seconds, environment):
    if not shutil.which(stage.command[0]):
        return f"not run: there is no {stage.command[0]}", ""
    with tempfile.TemporaryFile("w+", errors="replace") as output:
        streams = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
        environment = environment | stage.environment
        process = subprocess.Popen(stage.command, cwd=ROOT, env=environment, start_new_session=True, **streams)
        try:
            outcome = f"failed with status {process.returncode}" if process.wait(seconds) else "passed"
        except subprocess.TimeoutExpired:
            outcome = "stopped at its time limit"
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
        with suppress(subprocess.TimeoutExpired):  # A stuck card may never let it go.
            process.wait(2)
        output.seek(0)
        return outcome, output.read()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--wheels", type=Path, help="a folder with wheels of the packages that this host lacks")
    parser.add_argument("--output", type=Path, default=Path("gpu-report.md"))
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as site:
        if args.wheels:
            if not (wheels := sorted(args.wheels.glob("*.whl"))):
                parser.error(f"there are no wheels in {args.wheels}")
            options = ["--quiet", "--no-index", "--no-deps", "--no-compile", "--target", site]
            subprocess.run([*PYTHON, "-m", "pip", "install", *options, *wheels], check=False)
        (package := Path(site, "rankguard")).mkdir()
        for entry in (ROOT / "src/rankguard").iterdir():  # A zip has plain files in place of the links there.
            (package / entry.name).symlink_to(ROOT / entry.name if (ROOT / entry.name).is_dir() else entry)
        paths = os.pathsep.join(filter(None, [site, os.environ.get("PYTHONPATH")]))
        passed = run_stages(STAGES, args.output, os.environ | {"PYTHONPATH": paths, "HF_HUB_OFFLINE": "1"})
    print(f"The report is in {args.output}.")
    return not passed


if __name__ == "__main__":
    sys.exit(main())
