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


def mix(word: Tensor) -> Tensor:
    """A bijection of unsigned 32-bit words, which are held here in int64."""
    word = word & _WORD
    word = (word ^ word >> 16) * MIX_FIRST & _WORD
    word = (word ^ word >> 13) * MIX_SECOND & _WORD
    return word ^ word >> 16


def gumbel_noise(seed: int, position: int, vocab: int) -> Tensor:
    """Each token's noise. The two keys are made once a row, and a token then costs two mixes."""
    low, high, place = torch.tensor([seed & _WORD, seed >> 32, position])
    inner = mix(mix(mix(place + KEY_OFFSET) ^ low) ^ high)
    outer = mix(mix(mix(high + KEY_OFFSET) ^ low) + place)
    bits = mix(mix(torch.arange(vocab) ^ inner) + outer)
    uniform = ((bits >> 32 - NOISE_BITS).float() + 0.5) * 2.0**-NOISE_BITS
    return -torch.log(-torch.log(uniform))


def sample_row(logits: Tensor, sampling_params: list[float], seed: int, position: int) -> int:
    """NaN counts as a ban. Each filter keeps a prefix of the tokens, ordered by falling logit and then by rising id."""
    temperature, top_k, top_p, min_p = sampling_params
    logits = logits.nan_to_num(nan=-torch.inf, neginf=-torch.inf)
    if temperature == 0 or logits.max() == -torch.inf:
        return int(logits.argmax())
    scaled = (logits - logits.max()) / temperature
    order = logits.argsort(descending=True, stable=True)
    order = order[scaled[order].exp() >= min_p]
    if top_k > 0:
        order = order[: min(int(top_k), len(order))]
    if top_p < 1:
        mass = scaled[order].exp().double().cumsum(0)
        order = order[: 1 + int((mass < top_p * mass[-1]).sum())]
    kept = order.sort().values
    return int(kept[(scaled + gumbel_noise(seed, position, len(logits)))[kept].argmax()])


def sample(logits: Tensor, sampling: SamplingBatch | None) -> Tensor:
    sampling_params = sampling.sampling_params.tolist() if sampling else [[0.0, 0.0, 1.0, 0.0]] * len(logits)
    keys = sampling.keys.tolist() if sampling else [[0, 0]] * len(logits)
    chosen = [sample_row(row, settings, *key) for row, settings, key in zip(logits, sampling_params, keys, strict=True)]
    return torch.tensor(chosen, dtype=torch.int32)


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps) * weight


def rotate(heads: Tensor, angles: Tensor) -> Tensor:
    """RoPE on [tokens, heads, head_dim], with each token's row of `Heads.rope`."""
    cosines, sines = angles[:, None].chunk(2, -1)
    first, second = heads.chunk(2, -1)
    return torch.cat([first * cosines - second * sines, second * cosines + first * sines], -1)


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
    distance = positions[:, None] - torch.arange(len(keys))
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
        local = self._batch.tokens.long() - self._shard.vocab.start
        held = (local >= 0) & (local < self._shard.vocab.size)
        embedded = torch.where(held[:, None], table.parts["weight"][local * held].float(), 0)
        return torch.zeros_like(embedded), embedded

    def add_and_norm(self, residual: Tensor, delta: Tensor, weight: Tensor, logit_rows_only: bool = False) -> Tensor:
        normed = rms_norm(residual.add_(delta), weight, self._shape.norm_eps)
        return normed[self._batch.logit_tokens] if logit_rows_only else normed

    def gated_product(self, x: Tensor, matrix: Matrix) -> Tensor:
        gate, up = linear(x, matrix).chunk(2, -1)
        return functional.silu(gate) * up

    def rotate_and_store(self, qkv: Tensor, heads: Heads) -> Tensor:
        batch, eps = self._batch, self._shape.norm_eps
        sizes = [self._shard.heads.size, self._shard.kv_heads.size, self._shard.kv_heads.size]
        queries, keys, values = torch.split(torch.unflatten(qkv, 1, (-1, self._shape.head_dim)), sizes, 1)
        if heads.query_norm is not None and heads.key_norm is not None:
            queries, keys = rms_norm(queries, heads.query_norm, eps), rms_norm(keys, heads.key_norm, eps)
        angles = heads.rope[batch.positions]
        stored = encode_heads(torch.cat([rotate(keys, angles), values], 1), self._cache_dtype)
        self._cache[self._places(heads, batch.token_rows, batch.positions)] = stored
        return rotate(queries, angles)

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
