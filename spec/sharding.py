"""Which heads, MLP columns and vocabulary rows each rank holds."""

from itertools import pairwise

from msgspec import Struct

from rankguard.spec.errors import SetupError
from rankguard.spec.model_shape import ModelShape

COLUMN_UNIT = 32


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


def split(shape: ModelShape, ranks: int) -> tuple[Shard, ...]:
    most = min(shape.heads, shape.vocab, -(-shape.intermediate // _column_unit(shape, ranks)))
    if ranks > most:
        raise SetupError(f"--tensor-parallel-size {ranks} is more than the {most} parts that this model splits into")
    group = shape.queries_per_kv
    by_query, by_kv = _spans(shape.heads, ranks, 1), _spans(shape.heads, ranks, group)
    choices = [by_query, by_kv] if ranks <= shape.kv_heads else [by_query]
    # KV heads set the cache's capacity, so they are levelled first.
    heads = min(choices, key=lambda spans: (max(_kv_heads(s, group).size for s in spans), max(s.size for s in spans)))
    columns = _spans(shape.intermediate, ranks, _column_unit(shape, ranks))
    vocab = _spans(shape.vocab, ranks, COLUMN_UNIT if shape.vocab >= ranks * COLUMN_UNIT else 1)
    return tuple(
        Shard(span, _kv_heads(span, group), span.start % group, columns[rank], vocab[rank])
        for rank, span in enumerate(heads)
    )


def _column_unit(shape: ModelShape, ranks: int) -> int:
    return shape.weight_format.group_size or (COLUMN_UNIT if shape.intermediate >= ranks * COLUMN_UNIT else 1)


def _kv_heads(heads: Span, group: int) -> Span:
    return Span(heads.start // group, -(-heads.stop // group))


def _spans(total: int, parts: int, unit: int) -> list[Span]:
    units = -(-total // unit)
    bounds = [min(total, units * part // parts * unit) for part in range(parts + 1)]
    return [Span(start, stop) for start, stop in pairwise(bounds)]
