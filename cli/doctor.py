"""`rankguard doctor`: proves an installation on this machine's devices, with no download."""

import argparse
import os
import platform
import subprocess
import sys
from collections.abc import Iterator
from importlib.metadata import version

import msgspec

from rankguard import __version__
from rankguard.cli.options import add_settings, read_settings
from rankguard.spec.processes import end_with_parent
from rankguard.spec.settings.schema import Settings
from rankguard.supervisor.keeper.processes import ZYGOTE_ENVIRONMENT
from rankguard.tools import terminal
from rankguard.tools.doctor.failover import check_failover
from rankguard.tools.doctor.messages import Examination, Finding, Group

_RESULTS = {True: "ok", False: "FAILED", None: "-"}
_LIBRARIES = ("torch", "triton", "numba", "cuda-bindings")


def configure(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Of the settings, it uses --device, --device-ids, -tp, --dtype and --enforce-eager."
    parser.add_argument("--json", action="store_true", help="Print JSON.")
    add_settings(parser)


def run(args: argparse.Namespace) -> int:
    if args.model_argument is None:
        vars(args).setdefault("model", "unused")
    findings = []
    for finding in _findings(read_settings(args)):
        findings.append(finding)
        print(f"{finding.check}, {finding.subject}: {_RESULTS[finding.passed]}", file=sys.stderr)
    failures = sum(finding.passed is False for finding in findings)
    if args.json:
        terminal.print_json({"passed": not failures, "findings": list(map(msgspec.structs.asdict, findings))})
    else:
        _show(findings, failures)
    return 1 if failures else 0


def _findings(settings: Settings) -> Iterator[Finding]:
    libraries = ", ".join(f"{name} {version(name)}" for name in _LIBRARIES)
    system = f"Python {platform.python_version()}, {platform.system()} {platform.release()} {platform.machine()}"
    yield Finding("versions", f"rankguard {__version__}", None, f"{libraries}, {system}")
    group = None
    for message in _examine_devices(settings):
        if isinstance(message, Group):
            group = message
        else:
            yield message
    if group:
        yield from check_failover(group, enforce_eager=settings.enforce_eager)


def _examine_devices(settings: Settings) -> Iterator[Finding | Group]:
    dtype = "bfloat16" if settings.dtype == "auto" else settings.dtype
    examination = Examination(settings.device, settings.device_ids, settings.tensor_parallel_size, dtype)
    command = [sys.executable, "-P", "-m", "rankguard.tools.doctor.devices", msgspec.json.encode(examination).decode()]
    with subprocess.Popen(
        command,
        stdout=subprocess.PIPE,
        env=os.environ | ZYGOTE_ENVIRONMENT,
        start_new_session=True,  # Only this process gets Ctrl-C. The child ends when it does.
        preexec_fn=end_with_parent,
    ) as process:
        assert process.stdout is not None
        for line in process.stdout:
            yield msgspec.json.decode(line, type=Finding | Group)
    if process.returncode:
        yield Finding("runtime", "this host", False, f"it ended with status {process.returncode}; see the lines above")


def _show(findings: list[Finding], failures: int) -> None:
    table = terminal.table("check", "of", "result", "detail")
    order = list(dict.fromkeys(finding.check for finding in findings))
    for finding in sorted(findings, key=lambda finding: (order.index(finding.check), finding.subject)):
        table.add_row(finding.check, finding.subject, _RESULTS[finding.passed], terminal.one_line(finding.detail))
    terminal.console().print(table)
    print(f"\n{failures} of the checks failed." if failures else "\nEvery check passed.")
