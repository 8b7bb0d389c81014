"""The plain torch twin of every kernel. It is slow, computes in float32, and defines what the tuned ones must give."""

from itertools import pairwise

import torch
from torch import Tensor
from torch.nn import functional

from rankguard.kernels.ops import Batch, Collectives, Heads, Layout, Matrix, MatrixValues, Model, SamplingBatch
from rankguard.spec.deployment import BLOCK_TOKENS, CacheDType, Deployment
from rankguard.spec.model_shape import DType
from rankguard.spec.weight_formats import MatrixForm

INT8_LIMIT = 127.0
FP8_LIMIT = 448.0  # Of float8_e4m3fn.
SMALLEST_SCALE = 1e-20

MIX_FIRST, MIX_SECOND = 0x85EBCA6B, 0xC2B2AE35  # MurmurHash3's finalizer.
KEY_OFFSET = 0x9E3779B9
NOISE_BITS = 23  # The most that leave (n + 0.5) exact in float32, so the uniform is never 0 or 1.
_WORD = 0xFFFFFFFF
_SAMPLED_AT_ONCE = 16  # Rows, which bounds the memory.


def mix(word: Tensor) -> Tensor:
    """A bijection of unsigned 32-bit words, which are held here in int64."""
    word = word & _WORD
    word = (word ^ word >> 16) * MIX_FIRST & _WORD
    word = (word ^ word >> 13) * MIX_SECOND & _WORD
    return word ^ word >> 16


def gumbel_noise(keys: Tensor, vocab: int) -> Tensor:
    """[rows, vocab], from each row's seed and position. Two keys are made once a row, and a token costs two mixes."""
    low, high, place = keys[:, :1] & _WORD, keys[:, :1] >> 32, keys[:, 1:]
    inner = mix(mix(mix(place + KEY_OFFSET) ^ low) ^ high)
    outer = mix(mix(mix(high + KEY_OFFSET) ^ low) + place)
    bits = mix(mix(torch.arange(vocab, device=keys.device) ^ inner) + outer)
    uniform = ((bits >> 32 - NOISE_BITS).float() + 0.5) * 2.0**-NOISE_BITS
    return -torch.log(-torch.log(uniform))


def sample_rows(logits: Tensor, sampling_params: Tensor, keys: Tensor) -> Tensor:
    """Each filter keeps a prefix of the tokens, ordered by falling logit and then by rising id."""
    temperature, top_k, top_p, min_p = sampling_params[:, :, None].unbind(1)
    ranked, order = logits.sort(descending=True, stable=True)
    scaled = (ranked - ranked[:, :1]) / temperature
    kept = (scaled.exp() >= min_p) & ((top_k <= 0) | (torch.arange(logits.shape[1], device=logits.device) < top_k))
    mass = (scaled.exp() * kept).double().cumsum(1)
    kept[:, 1:] &= (top_p >= 1) | (mass[:, :-1] < top_p * mass[:, -1:])
    by_id = torch.empty_like(scaled).scatter_(1, order, torch.where(kept, scaled, -torch.inf))
    is_greedy = (temperature == 0) | (ranked[:, :1] == -torch.inf)
    return torch.where(is_greedy[:, 0], order[:, 0], (by_id + gumbel_noise(keys, logits.shape[1])).argmax(1))


def sample(logits: Tensor, sampling: SamplingBatch | None) -> Tensor:
    """NaN counts as a ban."""
    logits = logits.nan_to_num(nan=-torch.inf, neginf=-torch.inf)
    if sampling is None:
        return logits.argmax(1).int()
    parts = (torch.split(each, _SAMPLED_AT_ONCE) for each in (logits, sampling.sampling_params, sampling.keys))
    return torch.cat([sample_rows(*some) for some in zip(*parts, strict=True)]).int()


def embed(tokens: Tensor, table: Tensor, first_id: int) -> Tensor:
    local = tokens.long() - first_id
    held = (local >= 0) & (local < len(table))
    return torch.where(held[:, None], table[local * held], 0)


def join_logits(parts: Tensor, bounds: tuple[int, ...], logits: Tensor) -> None:
    """From [ranks, rows, widest] to [rows, vocabulary]. Rank r holds the ids [bounds[r], bounds[r + 1])."""
    for part, (start, stop) in zip(parts, pairwise(bounds), strict=True):
        logits[:, start:stop] = part[:, : stop - start]


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps) * weight


def rotate(heads: Tensor, angles: Tensor) -> Tensor:
    """RoPE on [tokens, heads, head_dim], with each token's row of `Heads.rope`."""
    cosines, sines = angles[:, None].chunk(2, -1)
    first, second = heads.chunk(2, -1)
    return torch.cat([first * cosines - second * sines, second * cosines + first * sines], -1)


def norm_and_rotate(qkv: Tensor, kv_heads: int, positions: Tensor, heads: Heads, eps: float) -> tuple[Tensor, Tensor]:
    """From [tokens, all heads, head_dim]: the queries, and what is cached, which is the keys and then the values."""
    queries, keys, values = torch.split(qkv, [qkv.shape[1] - 2 * kv_heads, kv_heads, kv_heads], 1)
    if heads.query_norm is not None and heads.key_norm is not None:
        queries, keys = rms_norm(queries, heads.query_norm, eps), rms_norm(keys, heads.key_norm, eps)
    angles = heads.rope[positions]
    return rotate(queries, angles), torch.cat([rotate(keys, angles), values], 1)


def dense(matrix: Matrix) -> Tensor:
    """The float32 [outputs, inputs] that a matrix in `ReferencePacking` stands for."""
    weight = matrix.parts["weight"].float()
    if not matrix.form.group_size:
        return weight
    groups = torch.unflatten(weight, 1, (-1, matrix.form.group_size))
    return ((groups - matrix.parts["zeros"][..., None]) * matrix.parts["scales"][..., None]).flatten(1)


def linear(x: Tensor, matrix: Matrix) -> Tensor:
    return functional.linear(x, dense(matrix), matrix.parts["bias"].float() if matrix.form.biased else None)


def encode_heads(heads: Tensor, cache_dtype: CacheDType) -> Tensor:
    """The bytes of each head of [..., head_dim]. In 8 bits: codes rounded to the nearest, then a float32 scale."""
    if cache_dtype not in ("int8", "fp8"):
        return heads.to(getattr(torch, cache_dtype)).contiguous().view(torch.uint8)
    limit = INT8_LIMIT if cache_dtype == "int8" else FP8_LIMIT
    scales = (heads.abs().amax(-1, keepdim=True) / limit).clamp(min=SMALLEST_SCALE)
    scaled = heads / scales
    codes = scaled.round().to(torch.int8) if cache_dtype == "int8" else scaled.to(torch.float8_e4m3fn)
    return torch.cat([codes.view(torch.uint8), scales.view(torch.uint8)], -1)


def decode_heads(stored: Tensor, cache_dtype: CacheDType) -> Tensor:
    if cache_dtype not in ("int8", "fp8"):
        return stored.view(getattr(torch, cache_dtype)).float()
    codes = stored[..., :-4].view(torch.int8 if cache_dtype == "int8" else torch.float8_e4m3fn)
    return codes.float() * stored[..., -4:].view(torch.float32)


def attend(queries: Tensor, keys: Tensor, values: Tensor, positions: Tensor, window: int) -> Tensor:
    """Queries at `positions` over the keys and values from position 0 on. All are [tokens, heads, head_dim]."""
    distance = positions[:, None] - torch.arange(len(keys), device=keys.device)
    unseen = (distance < 0) | (distance >= (window or len(keys)))
    scores = torch.einsum("qhd,khd->hqk", queries, keys) * queries.shape[-1] ** -0.5
    return torch.einsum("hqk,khd->qhd", scores.masked_fill(unseen, -torch.inf).softmax(-1), values)


class ReferencePacking:
    """Keeps a matrix as it is given, with dense weights and biases rounded to `dtype`."""

    def __init__(self, dtype: DType) -> None:
        self._dtype: torch.dtype = getattr(torch, dtype)

    def layout(self, form: MatrixForm) -> Layout:
        layout: Layout = {"weight": ((form.outputs, form.inputs), torch.uint8 if form.group_size else self._dtype)}
        if form.group_size:
            groups = (form.outputs, form.inputs // form.group_size)
            layout |= {"scales": (groups, torch.float16), "zeros": (groups, torch.uint8)}
        if form.biased:
            layout["bias"] = ((form.outputs,), self._dtype)
        return layout

    def pack(self, values: MatrixValues, into: Matrix) -> None:
        for name, part in into.parts.items():
            part.copy_(getattr(values, name))


class ReferenceBackend:
    product = staticmethod(linear)
    sample = staticmethod(sample)

    def __init__(self, deployment: Deployment, rank: int, model: Model, cache: Tensor) -> None:
        self._shape, self._shard = shape, shard = deployment.shape, deployment.shards[rank]
        self._model, self._cache_dtype = model, deployment.cache_dtype
        blocks = len(cache) // deployment.block_bytes(rank)
        self._cache = cache.view(blocks, shape.cache_slots, BLOCK_TOKENS, 2 * shard.kv_heads.size, -1)
        self._kv_head_of = (torch.arange(shard.heads.size) + shard.head_offset) // shape.queries_per_kv

    def forward(self, batch: Batch, collectives: Collectives[Tensor]) -> Tensor:
        self._batch = batch
        return self._model.forward(self, collectives)

    def embed(self, table: Matrix) -> tuple[Tensor, Tensor]:
        embedded = embed(self._batch.tokens, table.parts["weight"], self._shard.vocab.start).float()
        return torch.zeros_like(embedded), embedded

    def add_and_norm(self, residual: Tensor, delta: Tensor, weight: Tensor, logit_rows_only: bool = False) -> Tensor:
        normed = rms_norm(residual.add_(delta), weight, self._shape.norm_eps)
        return normed[self._batch.logit_tokens] if logit_rows_only else normed

    def gated_product(self, x: Tensor, matrix: Matrix) -> Tensor:
        gate, up = linear(x, matrix).chunk(2, -1)
        return functional.silu(gate) * up

    def rotate_and_store(self, qkv: Tensor, heads: Heads) -> Tensor:
        batch, qkv = self._batch, torch.unflatten(qkv, 1, (-1, self._shape.head_dim))
        queries, cached = norm_and_rotate(qkv, self._shard.kv_heads.size, batch.positions, heads, self._shape.norm_eps)
        self._cache[self._places(heads, batch.token_rows, batch.positions)] = encode_heads(cached, self._cache_dtype)
        return queries

    def attend(self, queries: Tensor, heads: Heads) -> Tensor:
        mixed = []
        for start, stop in pairwise(self._batch.segment_starts.tolist()):
            positions = self._batch.positions[start:stop]
            context = self._places(heads, self._batch.token_rows[start], torch.arange(int(positions[-1]) + 1))
            halves = decode_heads(self._cache[context], self._cache_dtype).chunk(2, 1)
            keys, values = (half[:, self._kv_head_of] for half in halves)
            mixed.append(attend(queries[start:stop], keys, values, positions, heads.window))
        return torch.cat(mixed).flatten(1)

    def _places(self, heads: Heads, rows: Tensor, positions: Tensor) -> tuple[Tensor, int, Tensor]:
        return self._batch.block_tables[rows, positions // BLOCK_TOKENS], heads.cache_slot, positions % BLOCK_TOKENS
