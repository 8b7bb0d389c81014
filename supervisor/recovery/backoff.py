"""Exponential back-off, for restarts and for probes."""


def back_off(failures: int, first: float, longest: float, growth: float = 2) -> float:
    """Returns the seconds to wait after this many failures in a row."""
    return float(min(longest, first * growth ** min(failures - 1, 30))) if failures > 0 else 0.0
