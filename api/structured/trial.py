"""Converts and compiles a large grammar in a throwaway process first.

llguidance follows references by recursion. A long chain of them overflows the stack, which would end the front. Its
conversion of GBNF takes time in proportion to the square of the length, in part with the GIL held.
"""

import json
import resource
import subprocess
import sys
import threading
from functools import lru_cache

SAFE_CHARACTERS = 4096  # Too few for a long chain.
SECONDS = 10  # Of processor time.
_STACK_BYTES = 2 * 2**20  # A quarter of what the front's threads have.


def safe_grammar(source: str) -> str:
    """What llguidance can be given without harm, though it may be invalid. Raises ValueError if there is none."""
    text, problem = _tried(source) if len(source) > SAFE_CHARACTERS else _converted(source)
    if problem:
        raise ValueError(problem)
    return text


def _converted(source: str) -> tuple[str, str]:
    """The source with each client's grammar in Lark, or what is wrong with one."""
    from llguidance import grammar_from

    document = json.loads(source)
    written = [part for part in document["grammars"] if "gbnf_or_lark" in part]
    try:
        for part in written:
            part["lark_grammar"] = grammar_from("grammar", part.pop("gbnf_or_lark"))
    except ValueError as error:
        return "", str(error)
    return json.dumps(document) if written else source, ""


@lru_cache(maxsize=32)
def _tried(source: str) -> tuple[str, str]:
    command = [sys.executable, "-P", __file__]
    trial = subprocess.run(command, input=source.encode(), capture_output=True, check=False, start_new_session=True)
    if trial.returncode > 0:
        raise RuntimeError(f"the trial of a grammar could not run: {trial.stderr.decode(errors='replace')}")
    if trial.returncode < 0:
        return "", "cannot be compiled: it is too deep or too complex"
    text, problem = json.loads(trial.stdout)
    return text, problem


def _try_standard_input() -> None:
    from llguidance import LLMatcher, LLTokenizer

    resource.setrlimit(resource.RLIMIT_CPU, (SECONDS, SECONDS))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    text, problem = _converted(sys.stdin.buffer.read().decode())
    print(json.dumps([text, problem]))
    threading.stack_size(_STACK_BYTES)
    threading.Thread(target=lambda: LLMatcher(LLTokenizer("byte"), text, log_level=0).compute_bitmask()).start()


if __name__ == "__main__":
    _try_standard_input()
