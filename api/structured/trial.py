"""Compiles a large grammar in a throwaway process first.

llguidance follows references by recursion. A long chain of them overflows the stack, which would end the front.
"""

import resource
import subprocess
import sys
import threading
from functools import lru_cache

SAFE_CHARACTERS = 4096  # Too few for a long chain.
SECONDS = 10  # Of processor time.
_STACK_BYTES = 2 * 2**20  # A quarter of what the front's threads have.


@lru_cache(maxsize=32)
def compiles_safely(source: str) -> bool:
    """Says nothing of whether the grammar is valid."""
    command = [sys.executable, "-P", __file__]
    trial = subprocess.run(command, input=source.encode(), capture_output=True, check=False)
    if trial.returncode > 0:
        raise RuntimeError(f"the trial of a grammar could not run: {trial.stderr.decode(errors='replace')}")
    return trial.returncode == 0


def _try_standard_input() -> None:
    from llguidance import LLMatcher, LLTokenizer

    resource.setrlimit(resource.RLIMIT_CPU, (SECONDS, SECONDS))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    source = sys.stdin.buffer.read().decode()
    threading.stack_size(_STACK_BYTES)
    threading.Thread(target=lambda: LLMatcher(LLTokenizer("byte"), source, log_level=0).compute_bitmask()).start()


if __name__ == "__main__":
    _try_standard_input()
