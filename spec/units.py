"""Sizes, as people write and read them."""

import re
from fractions import Fraction

_SIZE = re.compile(r"([+-]?\d{1,30}(?:\.\d{1,30})?(?:e\+?\d{1,2})?)\s*(?:([kmgt])(i?))?(b?)", re.IGNORECASE | re.ASCII)


def parse_size(text: str) -> int:
    """As in vLLM, `k` is 1,000 and `K` is 1,024. `KB` is 1,000, and `Ki` and `KiB` are 1,024."""
    match = _SIZE.fullmatch(text.replace("_", ""))
    if not match:
        raise ValueError("not a size")
    number, prefix, binary, unit = match.groups()
    if not prefix:
        if Fraction(number).denominator != 1:
            raise ValueError("not a whole number")
        return int(Fraction(number))
    base = 1024 if binary or (prefix.isupper() and not unit) else 1000
    return int(Fraction(number) * base ** ("kmgt".index(prefix.lower()) + 1))


def format_bytes(size: int) -> str:
    for unit, scale in (("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10)):
        if abs(size) >= scale:
            return f"{size / scale:,.2f} {unit}"
    return f"{size} B"
