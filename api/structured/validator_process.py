"""The process that validates JSON against schemas. It runs as a script, and imports nothing of ours.

Each input line is `[seconds, [[schema, text or null], ...]]`. The reply is a line with `[index, problem]` for the first
bad pair, or null. The kernel kills the process when a line takes more CPU time than its seconds. A schema may instead
be `lark` or `regex`, a space, and a grammar that the plain text must match.
"""

import json
import math
import resource
import signal
import sys
from decimal import Decimal
from functools import lru_cache

from jsonschema_rs import Draft202012Validator, FancyRegexOptions, ValidationError
from llguidance import LLMatcher, LLTokenizer, grammar_from

_MEMORY_BYTES = 2**31
_QUOTED_CHARACTERS = 300


@lru_cache(maxsize=64)
def _validator(schema: str) -> Draft202012Validator:
    # A pattern that hit the regex engine's own limit would count as not matching, and so would satisfy a `not`.
    patterns = FancyRegexOptions(backtrack_limit=2**62, size_limit=2**28)
    return Draft202012Validator(
        json.loads(schema), validate_formats=True, offline=True, pattern_options=patterns, mask="the value"
    )


def _number(text: str) -> float | Decimal:
    """Parses a float as a client would, unless it overflows."""
    return number if math.isfinite(number := float(text)) else Decimal(text)


def _pointer(path: list[str | int]) -> str:
    return "".join(f"/{step}" for step in path)[-_QUOTED_CHARACTERS:]


def _mismatch(grammar: str, text: str | None) -> str | None:
    syntax, _, definition = grammar.partition(" ")
    try:
        source = grammar_from("lark" if syntax == "lark" else "regex", definition)
        matcher = LLMatcher(LLTokenizer("byte"), source, log_level=0)
    except ValueError as error:
        return f"cannot be compiled: {error}"
    if matcher.is_error():
        return f"cannot be compiled: {matcher.get_error()[:_QUOTED_CHARACTERS]}"
    if text is None:
        return None
    data = text.encode()
    if (taken := matcher.try_consume_tokens(list(data))) == len(data) and matcher.is_accepting():
        return None
    return f"breaks the grammar of its `format` at byte {taken}"


def _problem(schema: str, text: str | None) -> str | None:
    if schema.startswith(("lark ", "regex ")):
        return _mismatch(schema, text)
    try:
        validator = _validator(schema)
    except ValidationError as error:
        return f"is not a valid JSON schema at `#{_pointer(error.instance_path)}`: {error.message}"
    except ValueError as error:
        return f"is not a valid JSON schema: {error}"
    if text is None:
        return None
    try:
        validator.validate(json.loads(text, parse_float=_number, parse_constant=int))
    except ValidationError as error:
        is_false = error.kind.name == "falseSchema"
        keyword = "false" if is_false else next(step for step in error.schema_path[::-1] if isinstance(step, str))
        where = f"at `${_pointer(error.instance_path)}`, in `#{_pointer(error.schema_path)}`"
        return f"breaks `{keyword}` {where}: {error.message[:_QUOTED_CHARACTERS]}"
    except (ValueError, ArithmeticError, RecursionError) as error:
        return f"cannot be read as JSON: {error}"
    return None


def _serve() -> None:
    hard = resource.getrlimit(resource.RLIMIT_AS)[1]
    if hard == resource.RLIM_INFINITY or hard > _MEMORY_BYTES:
        resource.setrlimit(resource.RLIMIT_AS, (_MEMORY_BYTES, hard))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    sys.set_int_max_str_digits(0)
    _validator("{}")  # Warm the library up, so that its startup is not charged to the first schema.
    for line in sys.stdin.buffer:
        seconds, pairs = json.loads(line)
        signal.setitimer(signal.ITIMER_PROF, seconds)
        problems = ((place, problem) for place, pair in enumerate(pairs) if (problem := _problem(*pair)))
        found = next(problems, None)
        signal.setitimer(signal.ITIMER_PROF, 0)
        print(json.dumps(found, ensure_ascii=True), flush=True)


if __name__ == "__main__":
    _serve()
