"""Runs a device's kernels beside their twin on a small random model, for the tests and for `rankguard doctor`."""

from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from rankguard.kernels import reference
from rankguard.kernels.ops import (
    Batch,
    Kernels,
    LayerWeights,
    Matrix,
    MatrixForm,
    MatrixValues,
    Packing,
    SamplingBatch,
    Weights,
)
from rankguard.spec.deployment import SCRATCH_BLOCK, CacheDType, Deployment, DeviceKind, blocks_for
from rankguard.spec.model_shape import DType, ModelShape, Quantization, Rope
from rankguard.spec.sharding import split

Segments = Sequence[tuple[int, int, int]]  # (row, start, stop)
MakeKernels = Callable[[Deployment, int, Weights, Tensor], Kernels[Any]]

HOST = torch.device("cpu")
# Prefill across blocks, then a mixed step whose chunk starts inside a block, then decode.
STEPS: Sequence[Segments] = (
    [(2, 0, 1), (0, 0, 70), (1, 0, 31)],
    [(0, 70, 71), (1, 31, 32), (2, 1, 40), (3, 0, 1)],
    [(1, 32, 33), (0, 71, 72), (2, 40, 41)],
)
# Of the twin's largest value. A code that rounds the other way moves by a whole step, so 8 bits are held less tightly.
TOLERANCES = {"float32": 1e-4, "float16": 6e-3, "bfloat16": 4e-2, "int8": 1e-2, "fp8": 5e-2}


def make_deployment(
    *,
    ranks: int = 1,
    device: DeviceKind = "cpu",
    dtype: DType = "float32",
    cache_dtype: CacheDType | None = None,
    group_size: int = 0,
    max_model_len: int = 256,
    max_num_seqs: int = 4,
    max_step_tokens: int = 128,
    **shape_fields: Any,
) -> Deployment:
    """A small deployment with blocks for every row at full length. Other keywords are fields of ModelShape."""
    sizes = {"layers": 2, "hidden": 96, "heads": 9, "kv_heads": 3, "head_dim": 16, "intermediate": 160, "vocab": 203}
    shape_fields = sizes | shape_fields
    shape = ModelShape(
        max_positions=max_model_len,
        rope=Rope(10_000.0),
        dtype=dtype,
        quantization=Quantization("awq", group_size) if group_size else None,
        **shape_fields,
    )
    return Deployment(
        folder="",
        shape=shape,
        shards=split(shape, ranks),
        device=device,
        dtype=dtype,
        cache_dtype=cache_dtype or dtype,
        max_model_len=max_model_len,
        max_num_seqs=max_num_seqs,
        max_step_tokens=max_step_tokens,
        num_blocks=1 + max_num_seqs * blocks_for(max_model_len),
        dummy_weights=True,
    )


def random_matrix(
    form: MatrixForm, packing: Packing, generator: torch.Generator, device: torch.device = HOST
) -> Matrix:
    size, spread = (form.outputs, form.inputs), form.inputs**-0.5
    bias = torch.randn(form.outputs, generator=generator) if form.biased else None
    if form.group_size:
        groups = (form.outputs, form.inputs // form.group_size)
        codes = torch.randint(16, size, generator=generator, dtype=torch.uint8)
        scales = (torch.rand(groups, generator=generator) + 0.5) * spread / 6
        values = MatrixValues(codes, scales.half(), torch.randint(17, groups, generator=generator).byte(), bias)
    else:
        values = MatrixValues(torch.randn(size, generator=generator) * spread, bias=bias)
    parts = {
        name: torch.zeros(dims, dtype=dtype, device=device) for name, (dims, dtype) in packing.layout(form).items()
    }
    matrix = Matrix(form, parts)
    packing.pack(values, matrix)
    return matrix


def random_weights(deployment: Deployment, rank: int, packing: Packing, device: torch.device = HOST) -> Weights:
    """The same values for every packing."""
    shape, shard = deployment.shape, deployment.shards[rank]
    generator = torch.Generator().manual_seed(deployment.seed + rank)
    group_size = shape.quantization.group_size if shape.quantization else 0
    queries, keys = shard.heads.size * shape.head_dim, shard.kv_heads.size * shape.head_dim

    def matrix(outputs: int, inputs: int, group_size: int = 0, biased: bool = False, gated: bool = False) -> Matrix:
        return random_matrix(MatrixForm(outputs, inputs, group_size, biased, gated), packing, generator, device)

    def norm(size: int) -> Tensor:
        return (torch.rand(size, generator=generator) + 0.5).to(device)

    layers = [
        LayerWeights(
            attention_norm=norm(shape.hidden),
            qkv=matrix(queries + 2 * keys, shape.hidden, group_size, shape.qkv_bias),
            query_norm=norm(shape.head_dim) if shape.qk_norm else None,
            key_norm=norm(shape.head_dim) if shape.qk_norm else None,
            output=matrix(shape.hidden, queries, group_size, shape.output_bias),
            mlp_norm=norm(shape.hidden),
            gate_up=matrix(2 * shard.columns.size, shape.hidden, group_size, shape.mlp_bias, gated=True),
            down=matrix(shape.hidden, shard.columns.size, group_size, shape.mlp_bias),
            window=shape.window if layer in shape.windowed_layers else 0,
        )
        for layer in range(shape.layers)
    ]
    embedding = matrix(shard.vocab.size, shape.hidden)
    head = embedding if shape.tied else matrix(shard.vocab.size, shape.hidden)
    frequencies = shape.rope.theta ** -(torch.arange(0, shape.head_dim, 2) / shape.head_dim)
    angles = torch.arange(deployment.max_model_len)[:, None] * frequencies
    return Weights(embedding, layers, norm(shape.hidden), head, torch.cat([angles.cos(), angles.sin()], 1).to(device))


def nan_cache(deployment: Deployment, rank: int, device: torch.device = HOST) -> Tensor:
    """Bytes of all ones, which are NaN in every float type."""
    return torch.full((deployment.num_blocks * deployment.block_bytes(rank),), 0xFF, dtype=torch.uint8, device=device)


def shuffled_block_tables(deployment: Deployment, device: torch.device = HOST) -> Tensor:
    rows, width = deployment.max_num_seqs, deployment.blocks_per_row
    tables = torch.full((rows + 1, width), SCRATCH_BLOCK, dtype=torch.int32)
    blocks = 1 + torch.randperm(deployment.num_blocks - 1, generator=torch.Generator().manual_seed(deployment.seed))
    tables[:rows] = blocks[: rows * width].view(rows, width)
    return tables.to(device)


def make_batch(deployment: Deployment, segments: Segments, block_tables: Tensor) -> Batch:
    """Tokens from the whole vocabulary that depend on row and position alone. Each segment's last one gets logits."""

    def tensor(values: list[int]) -> Tensor:
        return torch.tensor(values, dtype=torch.int32, device=block_tables.device)

    places = [(row, position) for row, start, stop in segments for position in range(start, stop)]
    lengths = [stop - start for _, start, stop in segments]
    starts = [0, *accumulate(lengths)]
    return Batch(
        tokens=tensor([hash(place) % deployment.shape.vocab for place in places]),
        positions=tensor([position for _, position in places]),
        token_rows=tensor([row for row, _ in places]),
        segment_starts=tensor(starts),
        logit_tokens=tensor([start - 1 for start in starts[1:]]),
        block_tables=block_tables,
        single_segments=next((index for index, length in enumerate(lengths) if length > 1), len(segments)),
        longest_segment=max(lengths),
        longest_context=max(stop for _, _, stop in segments),
    )


def tolerance(deployment: Deployment) -> float:
    return sum(TOLERANCES[kind] for kind in {deployment.dtype, deployment.cache_dtype})


def errors_against_twin(
    deployment: Deployment,
    make_kernels: MakeKernels,
    packing: Packing,
    *,
    rank: int = 0,
    steps: Sequence[Segments] = STEPS,
    device: torch.device = HOST,
) -> dict[str, float]:
    """The worst error of each call, as a share of the twin's largest value. Both get the tested kernels' deltas."""
    twin_weights = random_weights(deployment, rank, reference.ReferencePacking(deployment.dtype))
    twin = reference.ReferenceKernels(deployment, rank, twin_weights, nan_cache(deployment, rank))
    weights = random_weights(deployment, rank, packing, device)
    kernels = make_kernels(deployment, rank, weights, nan_cache(deployment, rank, device))
    twin_tables, tables = shuffled_block_tables(deployment), shuffled_block_tables(deployment, device)
    errors: dict[str, float] = {}

    def judge(name: str, result: Any, expected: Tensor) -> tuple[Any, Tensor]:
        actual = torch.as_tensor(result).to(HOST, torch.float32, copy=True)
        error = (actual - expected).abs().max() / expected.abs().max().clamp(min=1e-30)
        worst = float(error.nan_to_num(nan=torch.inf)) if actual.shape == expected.shape else torch.inf
        errors[name] = max(errors.get(name, 0.0), worst)
        return result, actual

    for segments in steps:
        batch, twin_batch = make_batch(deployment, segments, tables), make_batch(deployment, segments, twin_tables)
        delta, twin_delta = judge("embed", kernels.embed(batch), twin.embed(twin_batch))
        for layer in range(deployment.shape.layers):
            delta, twin_delta = judge("attention", kernels.attention(layer, delta), twin.attention(layer, twin_delta))
            delta, twin_delta = judge("mlp", kernels.mlp(layer, delta), twin.mlp(layer, twin_delta))
        judge("logits", kernels.logits(delta), twin.logits(twin_delta))
    return errors


def sampling_cases(vocab: int, repeats: int = 1) -> tuple[Tensor, SamplingBatch]:
    """Every filter, on rows that are smooth, full of ties, mostly banned, and not finite."""
    sampling_params = [
        (0, 0, 1, 0),
        (1, 0, 1, 0),
        (1e-5, 0, 1, 0),
        (2, 1, 1, 0),
        (3, 5, 1, 0),
        (1, vocab + 1, 1, 0),
        (2, 0, 0.6, 0),
        (2, 0, 1e-9, 0),
        (2, 0, 1, 0.4),
        (2, 0, 1, 1),
        (4, 20, 0.7, 0.1),
    ] * repeats
    generator = torch.Generator().manual_seed(vocab)
    smooth = torch.randn(len(sampling_params), vocab, generator=generator) * 2
    banned = smooth.masked_fill(smooth < 3.5, -torch.inf) - 10
    broken = torch.tensor([[torch.nan], [-torch.inf], [torch.inf]]).expand(3, vocab)
    logits = torch.cat([smooth, smooth.round().clamp(max=3), banned, broken])
    keys = torch.stack([torch.randint(top, (len(logits),), generator=generator) for top in (2**63 - 1, 2**20)], 1)
    return logits, SamplingBatch(torch.tensor([*sampling_params * 3, *[(1, 3, 0.5, 0)] * 3], dtype=torch.float32), keys)


def wrong_draws(kernels: Kernels[Any], vocab: int, repeats: int = 1, device: torch.device = HOST) -> list[int]:
    """The rows of `sampling_cases` where a sampler leaves its twin. A broken row only needs an id in range."""
    logits, draw = sampling_cases(vocab, repeats)
    wrong = torch.zeros(len(logits), dtype=torch.bool)
    sound = logits.amax(1).isfinite()
    for twin_draw, own_draw in (
        (None, None),
        (draw, SamplingBatch(draw.sampling_params.to(device), draw.keys.to(device))),
    ):
        chosen = kernels.sample(logits.to(device, copy=True), own_draw).cpu()
        wrong |= (sound & (chosen != reference.sample(logits, twin_draw))) | (chosen < 0) | (chosen >= vocab)
    return wrong.nonzero().flatten().tolist()
