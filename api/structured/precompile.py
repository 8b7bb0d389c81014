"""Converts and compiles a large grammar in a throwaway process, before the front compiles it.

llguidance follows references by recursion. A long chain of them overflows the stack, which would kill the front.
Converting GBNF also takes time that is quadratic in its length, partly with the GIL held.
"""

import json
import resource
import signal
import subprocess
import sys
import threading
from functools import lru_cache

SAFE_CHARACTERS = 4096  # A grammar this short cannot hold a long chain, and skips the process.
SECONDS = 10  # The process's CPU time.
WAIT_SECONDS = 60  # The deadline for a process that neither ends nor computes.
_TRIES = 3
_OWN_ENDINGS = (-signal.SIGXCPU, -signal.SIGSEGV, -signal.SIGBUS, -signal.SIGABRT)
# With this limit the process aborts by itself. The OOM killer would look like any other kill from outside.
_MEMORY_BYTES = 2**32
_STACK_BYTES = 2 * 2**20  # A quarter of what the front's threads have.


class PrecompileInterrupted(Exception):
    """Every attempt was killed or stopped from outside, which says nothing about the grammar."""


def safe_grammar(source: str) -> str:
    """Returns a grammar that cannot crash llguidance, though it may be invalid. Raises ValueError otherwise."""
    text, problem = _precompiled(source) if len(source) > SAFE_CHARACTERS else _converted(source)
    if problem:
        raise ValueError(problem)
    return text


def _converted(source: str) -> tuple[str, str]:
    """Converts each client's grammar to Lark, and drops the check-only parts. Returns the source, or else a problem."""
    from llguidance import grammar_from

    document = json.loads(source)
    checks = [part["must_have_a_key"] for part in document["grammars"] if "must_have_a_key" in part]
    if checks and not _all_have_a_key(checks):
        return "", "has `patternProperties` that leave no key beyond the listed ones; use `properties` alone"
    document["grammars"] = [part for part in document["grammars"] if "must_have_a_key" not in part]
    written = [part for part in document["grammars"] if "gbnf_or_lark" in part]
    try:
        for part in written:
            part["lark_grammar"] = grammar_from("grammar", part.pop("gbnf_or_lark"))
    except ValueError as error:
        return "", str(error)
    return json.dumps(document) if written or checks else source, ""


def _all_have_a_key(schemas: list[object]) -> bool:
    """Whether each schema allows some key. The compiler reports a schema's other faults."""
    from llguidance import LLMatcher, LLTokenizer

    tokenizer, opening = LLTokenizer("byte"), list(b'{"')
    grammars = (json.dumps({"grammars": [{"json_schema": schema}]}) for schema in schemas)
    matchers = (LLMatcher(tokenizer, grammar, log_level=0) for grammar in grammars)
    return all(each.is_error() or each.try_consume_tokens(opening) == len(opening) for each in matchers)


@lru_cache(maxsize=32)
def _precompiled(source: str) -> tuple[str, str]:
    """Returns the source or a problem, as `_converted` does. An interruption raises, and so is not cached."""
    command, data = [sys.executable, "-P", __file__], source.encode()
    for _ in range(_TRIES):
        try:
            process = subprocess.run(
                command, input=data, capture_output=True, check=False, start_new_session=True, timeout=WAIT_SECONDS
            )
        except subprocess.TimeoutExpired:
            continue
        if process.returncode > 0:
            raise RuntimeError(
                f"the process that precompiles a grammar could not run: {process.stderr.decode(errors='replace')}"
            )
        if process.returncode in _OWN_ENDINGS:
            return "", "cannot be compiled: it is too deep or too complex"
        if not process.returncode:
            text, problem = json.loads(process.stdout)
            return text, problem
    raise PrecompileInterrupted


def _precompile_standard_input() -> None:
    from llguidance import LLMatcher, LLTokenizer

    signal.signal(signal.SIGXCPU, signal.SIG_DFL)
    # The soft limit sends SIGXCPU, and the hard one SIGKILL.
    resource.setrlimit(resource.RLIMIT_CPU, (SECONDS, SECONDS + 1))
    hard = resource.getrlimit(resource.RLIMIT_AS)[1]
    if hard == resource.RLIM_INFINITY or hard > _MEMORY_BYTES:
        resource.setrlimit(resource.RLIMIT_AS, (_MEMORY_BYTES, hard))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    text, problem = _converted(sys.stdin.buffer.read().decode())
    print(json.dumps([text, problem]))
    threading.stack_size(_STACK_BYTES)
    threading.Thread(target=lambda: LLMatcher(LLTokenizer("byte"), text, log_level=0).compute_bitmask()).start()


if __name__ == "__main__":
    _precompile_standard_input()
