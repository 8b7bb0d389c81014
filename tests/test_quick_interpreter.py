"""The tests' changes to Triton's interpreter are in force, and change no result."""

import sys

import pytest

from tests.models.test_families import ALL_MODELS
from tests.support.checkpoints import write_checkpoint
from tests.support.installs import ROOT, run

pytestmark = pytest.mark.slow

PRINT_LOGITS = """
import sys
if sys.argv[2] == "plain":
    sys.meta_path.remove(sys.modules["sitecustomize"].InterpreterFinder)
from triton.runtime import interpreter
from tests.models import in_process

print(interpreter._patch_lang.__module__)
print(in_process.logits(in_process.deployment_of(sys.argv[1], 1), [5, 60, 7], [2, 3], "triton").tolist())
"""


def test_logits_are_the_same_to_the_bit(tmp_path):
    folder = write_checkpoint(tmp_path, **ALL_MODELS["deepseek_v3 fp8 block"])
    plain, quick = (
        run(sys.executable, "-c", PRINT_LOGITS, folder, kind, cwd=ROOT, env={"TRITON_INTERPRET": "1"}).splitlines()
        for kind in ("plain", "quick")
    )
    assert (plain[0], quick[0]) == ("triton.runtime.interpreter", "quick_interpreter")
    assert plain[1] == quick[1] and "nan" not in plain[1]
