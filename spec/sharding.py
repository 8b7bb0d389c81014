"""Which heads, MLP columns and vocabulary rows each rank holds.

A rank holds some columns of every expert, and not whole experts, so that every token loads all ranks alike.
"""

import math
from itertools import pairwise

from msgspec import Struct

from rankguard.spec.errors import SetupError
from rankguard.spec.matrix_form import BAND
from rankguard.spec.model_shape import MlpSpec, ModelShape
from rankguard.spec.weight_formats import Dense

COLUMN_UNIT = 32
UNEVENNESS = 1.05  # The widest rank may have this much more than it must, if that keeps groups of scales whole.


class Span(Struct, frozen=True, array_like=True):
    start: int
    stop: int

    @property
    def size(self) -> int:
        return self.stop - self.start

    def scaled(self, factor: int = 1) -> slice:
        return slice(self.start * factor, self.stop * factor)


class Shard(Struct, frozen=True):
    """Local query head i reads local KV head (i + head_offset) // queries_per_kv, so two ranks may hold one KV head."""

    heads: Span
    kv_heads: Span
    head_offset: int
    columns: Span
    vocab: Span
    expert_columns: Span
    shared_columns: Span
    linear_heads: Span  # Key heads of linear attention, each with its value heads.


def split(shape: ModelShape, ranks: int) -> tuple[Shard, ...]:
    has_mlp, mixture = any(isinstance(mlp, MlpSpec) for _, mlp in shape.layer_pattern), shape.mixture
    widths = shape.intermediate * has_mlp, mixture.width if mixture else 0, mixture.shared_width if mixture else 0
    finest = 1 if isinstance(shape.weight_format, Dense) else BAND
    linear_heads = shape.delta_net.key_heads if shape.delta_net else 0
    most = min(shape.heads, linear_heads or shape.heads, shape.vocab, *(-(-size // finest) for size in widths if size))
    if ranks > most:
        raise SetupError(f"--tensor-parallel-size {ranks} is more than the {most} parts that this model splits into")
    group = shape.queries_per_kv
    by_query, by_kv = _spans(shape.heads, ranks, 1), _spans(shape.heads, ranks, group)
    choices = [by_query, by_kv] if ranks <= shape.kv_heads else [by_query]
    # KV heads set the cache's capacity, so they are levelled first.
    heads = min(choices, key=lambda spans: (max(_kv_heads(s, group).size for s in spans), max(s.size for s in spans)))
    columns, experts, shared = (_columns(width, ranks, shape.weight_format.group_size, finest) for width in widths)
    vocab = _spans(shape.vocab, ranks, COLUMN_UNIT if shape.vocab >= ranks * COLUMN_UNIT else 1)
    parts = zip(heads, columns, vocab, experts, shared, _spans(linear_heads, ranks, 1), strict=True)
    return tuple(Shard(span, _kv_heads(span, group), span.start % group, *rest) for span, *rest in parts)


def _columns(width: int, ranks: int, group_size: int, finest: int) -> list[Span]:
    if width < ranks * COLUMN_UNIT:
        return _spans(width, ranks, finest)
    whole_groups = math.lcm(group_size or 1, COLUMN_UNIT)
    units = whole_groups, math.gcd(whole_groups, 2 * COLUMN_UNIT), COLUMN_UNIT
    choices = [_spans(width, ranks, unit) for unit in units if width >= ranks * unit]
    allowed = UNEVENNESS * max(span.size for span in choices[-1])
    return next(spans for spans in choices if all(span.size <= allowed for span in spans))


def _kv_heads(heads: Span, group: int) -> Span:
    return Span(heads.start // group, -(-heads.stop // group))


def _spans(total: int, parts: int, unit: int) -> list[Span]:
    units = -(-total // unit)
    bounds = [min(total, units * part // parts * unit) for part in range(parts + 1)]
    return [Span(start, stop) for start, stop in pairwise(bounds)]
