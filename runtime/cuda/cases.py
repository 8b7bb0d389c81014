"""Made-up arguments at one rank's shapes, on which each kernel is compared with its reference, and timed."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from msgspec import structs
from torch import Tensor

from rankguard.kernels.cache import KVCache
from rankguard.kernels.cuda import matrices, references
from rankguard.kernels.cuda.attention import AttentionPlan
from rankguard.kernels.cuda.cache import pages_of
from rankguard.kernels.cuda.catalog import experts_names, linear_names, norm_group_size
from rankguard.kernels.cuda.fp8 import Fp8Rows
from rankguard.kernels.cuda.progress import Ticker, Ticks
from rankguard.kernels.cuda.target import INTERPRETED, tiles
from rankguard.kernels.ops import (
    FIRST_BAD_TICK,
    PROGRESS_FIELDS,
    TICKS,
    AttentionParams,
    Batch,
    DeltaRuleParams,
    Experts,
    Matrix,
    ResidualUpdate,
    SamplingBatch,
)
from rankguard.rpc.messages import Segment
from rankguard.runtime import self_check
from rankguard.runtime.cuda.card import AnyCard
from rankguard.runtime.step.rows import make_batch
from rankguard.spec.cache_kinds import BLOCK_TOKENS
from rankguard.spec.cache_layout import PagesPlace
from rankguard.spec.checkpoint.weight_plan import vocabulary_matrix
from rankguard.spec.deployment import Deployment
from rankguard.spec.kernel_choices import EXPERTS
from rankguard.spec.matrix_form import BAND, MatrixForm
from rankguard.spec.model_shape import AttentionSpec, ExpertsSpec, LatentAttentionSpec, Mixture, ModelShape
from rankguard.spec.sharding import AttentionShape, attention_shape
from rankguard.spec.sublayer_plan import distinct_forms, sublayer_plan

TOKENS = 37  # No multiple of any tile.
# The keys that decode attention is timed on are more than a card's L2 cache holds.
_REQUESTS, _KEY_ELEMENTS, _PROMPT_TOKENS = (3, 0, 70) if INTERPRETED else (32, 2**25, 512)
_ROTATED_SEGMENTS = (0, TOKENS, TOKENS + 1), (1, 5, 4 + TOKENS)
_MAX_TRIED_TOKENS = 4096
_FP8_STEP = 1 / 14  # One FP8 step, relative to the largest value. A value between two codes may round to either.
_FP8_SUMS = 1e-2  # Tensor cores add FP8 products with fewer bits than float32 has.
_SHORTEST_CONTEXT, _LONGEST_CONTEXT = 3 * _PROMPT_TOKENS, 2**14


@dataclass(frozen=True)
class Case:
    arguments: Callable[[], tuple[Any, ...]]  # With fresh copies of what the kernel changes.
    outcome: Callable[..., list[Tensor]] = lambda result, *arguments: [result]
    slack: float = 0.0  # Error allowed on top of the tolerance of the activations' type.


def relative_errors(actual: Tensor, expected: Tensor) -> Tensor:
    """Each row's error, relative to that row's largest value. Integers must be equal."""
    if not expected.is_floating_point():
        return torch.where((actual == expected).all(), 0.0, torch.inf)
    errors = (actual.float() - expected.float()).abs().amax(-1) / expected.float().abs().amax(-1).clamp(min=1e-30)
    return errors.nan_to_num(nan=torch.inf)


def needed_kernels(deployment: Deployment) -> dict[str, Callable[["Cases"], Iterator[Case]]]:
    needed: dict[str, Callable[[Cases], Iterator[Case]]] = {
        "decode attention": partial(Cases.attention, has_prompts=False),
        "prefill attention": partial(Cases.attention, has_prompts=True),
    }
    shape = deployment.shape
    if shape.delta_net:
        needed["linear attention"] = Cases.linear_attention
    for name, (fewest, most) in token_ranges(deployment).items():
        cases = Cases.experts if name in EXPERTS else partial(Cases.linear, name=name)
        needed[name] = partial(cases, counts=[fewest] if INTERPRETED else [fewest, most])
    needed |= {
        "sampler": Cases.sampler,
        "masking logits": Cases.masking_logits,
        "add and norm": Cases.add_and_norm,
        **(
            {"rotate and store latents": Cases.latents}
            if shape.latent
            else {"rotate and store": Cases.rotate_and_store}
        ),
        "embedding": Cases.embedding,
        "joining logits": Cases.joining_logits,
        "cache checksums": Cases.checksums,
    }
    if shape.latent and shape.latent.q_lora_rank:
        needed["norm"] = Cases.norm
    if any(spec.gated for spec in _attentions(shape)) or (shape.mixture and shape.mixture.gates_shared):
        needed["gate"] = Cases.gate
    forms = distinct_forms(shape, deployment.shards[0])
    if any(form.experts for form in forms):
        needed["router"] = Cases.router
    if any(form.fp8_inputs for form in forms):
        needed["rounding to FP8"] = Cases.rounding
    if any(form.gated and not form.experts for form in forms):
        needed["activation"] = Cases.activation
    return needed | ({"entering a collective": Cases.entering} if len(deployment.shards) > 1 else {})


def _attentions(shape: ModelShape) -> list[AttentionSpec]:
    return [spec for spec in shape.attentions if isinstance(spec, AttentionSpec)]


def _plain_forms(deployment: Deployment, rank: int) -> list[MatrixForm]:
    """The forms of the matrices that `linear` takes, the LM head among them."""
    shape, shard = deployment.shape, deployment.shards[rank]
    head = vocabulary_matrix(shape.names.head, shape, shard).form
    return [form for form in (*distinct_forms(shape, shard), head) if not form.stacked]


def token_ranges(deployment: Deployment) -> dict[str, tuple[int, int]]:
    """For each kernel that is chosen by a step's size: the fewest and the most tokens that it is tried with."""
    shape, dtype, ranges = deployment.shape, getattr(torch, deployment.dtype), {}
    forms = (form for rank in range(len(deployment.shards)) for form in _plain_forms(deployment, rank))
    name_sets = [linear_names(form, dtype) for form in forms]
    if shape.mixture and any(isinstance(mlp, ExpertsSpec) for _, mlp in shape.distinct_layers):
        name_sets.insert(0, experts_names(shape.mixture))
    for names in name_sets:
        fewest = 1
        for most, name in names.items():
            if fewest <= min(most, deployment.max_step_tokens):
                ranges[name] = fewest, min(most, deployment.max_step_tokens, max(fewest, _MAX_TRIED_TOKENS))
            fewest = most + 1
    return ranges


class Cases:
    def __init__(
        self, deployment: Deployment, rank: int, card: AnyCard, planner: Callable[[AttentionPlan], None] | None = None
    ) -> None:
        """`planner` is the planning hook of the attention kernel under proof."""
        self._deployment, self._rank, self._card, self._device = deployment, rank, card, card.device
        self._shape, self._shard = deployment.shape, deployment.shards[rank]
        self._dtype: torch.dtype = getattr(torch, deployment.dtype)
        self._planner = planner

    def attention(self, *, has_prompts: bool) -> Iterator[Case]:
        for shape, spec in {self._shape_of(spec): spec for spec in self._shape.attentions}.items():
            usual = _KEY_ELEMENTS // (_REQUESTS * shape.kv_heads * shape.head_dim)
            context = min(max(usual, _SHORTEST_CONTEXT, shape.window + _PROMPT_TOKENS), _LONGEST_CONTEXT)
            requests = max(3, min(_REQUESTS, _REQUESTS * usual // context))
            pages, _, batch_of = self._cache(spec, requests, context)
            lone = [(row, context - 1 - 7 * row, context - 7 * row) for row in range(requests)]
            ragged = [(0, 0, 1), (1, 33, 34), (2, context - 1, context)]
            if has_prompts:
                lone = [(0, context - _PROMPT_TOKENS, context), (1, 0, _PROMPT_TOKENS - 11), *lone[2:]]
                ragged += [(row % requests, 29 + row, 31 + row + row % 3) for row in range(12)]
            elif drafts := self._deployment.most_drafts:
                ragged += [(0, context - 1 - drafts, context), (1, 0, 2), (2, context // 2, context // 2 + drafts)]
            for segments in (lone, ragged):
                yield self._attention_case(spec, pages, batch_of(segments))

    def rotate_and_store(self) -> Iterator[Case]:
        specs = (structs.replace(spec, formats=()) for spec in _attentions(self._shape))
        yield from map(self._rotation_case, dict.fromkeys(specs))

    def latents(self) -> Iterator[Case]:
        shape, spec = self._shape, self._shape.attentions[0]
        assert shape.latent
        pages, place, batch_of = self._cache(spec, 2, 2 * TOKENS)
        batch = batch_of(_ROTATED_SEGMENTS)
        rope = self._random(2 * TOKENS, shape.latent.qk_rope_head_dim).float()
        weight = self._random(shape.latent.kv_lora_rank).float()
        queries, down = self._qkv(spec, batch), self._latents()
        params = AttentionParams(self._shape_of(spec), place, rope, key_norm=weight)

        def outcome(_: None, queries: Tensor, down: Tensor, pages: Tensor, *rest: object) -> list[Tensor]:
            return [queries, references.read_cache(pages, shape.head_dim, *self._all_places(pages))]

        yield Case(lambda: (queries.clone(), down, pages.clone(), batch, params, shape.latent), outcome)

    def linear_attention(self) -> Iterator[Case]:
        lone = [(7 * row, 7 * row + 1) for row in range(_REQUESTS)]
        yield self._linear_attention_case(lone)
        yield self._linear_attention_case([(40, 42), (0, 2), *lone[:2], (0, TOKENS), (9, 9 + _PROMPT_TOKENS)])

    def norm(self) -> Iterator[Case]:
        latent = self._shape.latent
        assert latent
        yield _pure(self._latents(), self._random(latent.q_lora_rank).float(), latent.norm_eps)

    def gate(self) -> Iterator[Case]:
        shape, shard = self._shape, self._shard
        qkv = self._random(TOKENS, 2 * (shard.heads.size + shard.kv_heads.size) * shape.head_dim)
        for width, gates in ((shard.heads.size * shape.head_dim, qkv), (shape.hidden, self._random(TOKENS, 1).float())):
            yield Case(partial(lambda values, gates: (values.clone(), gates), self._random(TOKENS, width), gates))

    def linear(self, name: str, counts: list[int]) -> Iterator[Case]:
        for form in _plain_forms(self._deployment, self._rank):
            if name in linear_names(form, self._dtype).values():
                matrix, slack = self._matrix(form), _FP8_SUMS * form.fp8_inputs
                yield from (replace(_pure(self._inputs(count, form), matrix), slack=slack) for count in counts)

    def router(self) -> Iterator[Case]:
        yield replace(_pure(*self._routing_arguments(TOKENS)), outcome=lambda routing, *arguments: list(routing))

    def experts(self, counts: list[int]) -> Iterator[Case]:
        shape = self._shape
        assert shape.mixture
        for spec in dict.fromkeys(mlp for _, mlp in shape.distinct_layers if isinstance(mlp, ExpertsSpec)):
            plans = sublayer_plan(shape, self._shard, 0, spec).matrices
            experts = Experts(shape.mixture, self._matrix(plans["gate_up"].form), self._matrix(plans["down"].form))
            for count in counts:
                routing = references.route(*self._routing_arguments(count))
                case = _pure(self._inputs(count, experts.gate_up.form), *routing, experts, shape.activation)
                yield replace(case, slack=_FP8_STEP * experts.down.form.fp8_inputs)

    def sampler(self) -> Iterator[Case]:
        logits, sampling = self_check.sampling_cases(self._shape.vocab)
        sound = logits.amax(1).isfinite().to(self._device)
        settings = SamplingBatch(sampling.sampling_params.to(self._device), sampling.keys.to(self._device))

        def outcome(ids: Tensor, *arguments: object) -> list[Tensor]:
            return [ids * sound, (ids >= 0) & (ids < self._shape.vocab)]

        for each in (None, settings):
            yield replace(_pure(logits.to(self._device), each), outcome=outcome)

    def masking_logits(self) -> Iterator[Case]:
        logits = self._random(5, self._shape.vocab).float()
        size = 3, 1 + tiles(self._shape.vocab, 32)
        masks = torch.randint(-(2**31), 2**31, size, dtype=torch.int32, device=self._device)
        masks[:, 0] = masks.new_tensor([4, 0, 2])
        yield Case(lambda: (logits.clone(), masks), lambda _, logits, masks: [logits.view(torch.int32)])

    def checksums(self) -> Iterator[Case]:
        words = torch.randint(-(2**62), 2**62, (2, 5, 4100), device=self._device).transpose(0, 1)
        yield _pure(words, torch.tensor([4, 0, 2], dtype=torch.int32, device=self._device))

    def rounding(self) -> Iterator[Case]:
        forms = [form for form in distinct_forms(self._shape, self._shard) if form.fp8_inputs]
        for inputs, group_size in dict.fromkeys((form.inputs, form.group_size) for form in forms):
            for activation in (None, self._shape.activation):
                case = _pure(self._random(TOKENS, inputs * (2 if activation else 1)), group_size, activation)
                yield replace(case, outcome=lambda rounded, *arguments: [rounded.values()], slack=_FP8_STEP)

    def add_and_norm(self) -> Iterator[Case]:
        delta, residual = self._random(2, TOKENS, self._shape.hidden)
        weight = self._random(self._shape.hidden).float()
        logit_tokens = torch.tensor([0, 7, TOKENS - 1, -1], dtype=torch.int32, device=self._device)

        def arguments(
            update: ResidualUpdate, logit_tokens: Tensor | None, group_size: int | None = None
        ) -> tuple[Any, ...]:
            total = residual.to(torch.float32, copy=True)
            rounded = None if group_size is None else Fp8Rows.empty(delta, TOKENS, len(weight), group_size)
            return self._ticks(), delta, total, update, weight, self._shape.norm_eps, logit_tokens, rounded

        for normed in {False} | {bool(spec.result_norm) for layer in self._shape.distinct_layers for spec in layer}:
            of = partial(arguments, ResidualUpdate(0.7, weight.flip(0) if normed else None))
            yield Case(partial(of, None), lambda out, ticks, _, total, *rest: [out, total, *self._counted(ticks)])
            yield Case(partial(of, logit_tokens), lambda out, ticks, *rest: [out, *self._counted(ticks)])
            if (group_size := norm_group_size(self._shape, self._shard)) is not None:
                yield Case(partial(of, None, group_size), lambda out, *rest: [out, rest[-1].values()], _FP8_STEP)

    def activation(self) -> Iterator[Case]:
        for form in distinct_forms(self._shape, self._shard):
            if form.gated and not form.experts:
                yield _pure(self._random(TOKENS, form.outputs), self._shape.activation)

    def embedding(self) -> Iterator[Case]:
        held = self._shard.vocab
        tokens = torch.linspace(held.start - 1, held.stop, TOKENS).round().int()
        tokens[[1, -2]] = torch.tensor([held.start, held.stop - 1], dtype=torch.int32)
        yield _pure(tokens.to(self._device), self._random(held.size, self._shape.hidden), held.start)

    def joining_logits(self) -> Iterator[Case]:
        shards, bounds = self._deployment.shards, self._deployment.vocab_bounds
        parts = self._random(len(shards), 5, max(shard.vocab.size for shard in shards))
        yield Case(
            lambda: (self._ticks(), parts, bounds, torch.zeros(5, bounds[-1], device=self._device)),
            lambda _, ticks, parts, bounds, logits: [logits, *self._counted(ticks)],
        )

    def entering(self) -> Iterator[Case]:
        for value, starts_pass in ((0.0, True), (torch.nan, True), (torch.inf, False)):
            values = self._random(300, self._shape.hidden)
            values[-1, 0] = value
            yield Case(
                partial(lambda *rest: (self._ticks(), *rest), values, starts_pass),
                lambda _, ticks, *rest: [ticks.counters[FIRST_BAD_TICK], *self._counted(ticks)],
            )

    def _matrix(self, form: MatrixForm) -> Matrix:
        """A random matrix, scaled so that its outputs are about as large as its inputs."""
        experts, spread = (form.experts,) if form.experts else (), form.inputs**-0.5
        layout = matrices.CudaPacking(self._deployment.dtype).layout(form).items()
        parts = {name: torch.empty(*experts, *size, dtype=dtype, device=self._device) for name, (size, dtype) in layout}
        for name, part in parts.items():
            if name == "bias" or not form.quantized:
                part.normal_(std=1 if name == "bias" else spread)
            elif part.is_floating_point():
                part.uniform_(0.5, 1.5).mul_(spread / self_check.USUAL_CODE[form.encoding])
            elif name == "zeros":
                part.random_(17)
            else:
                part.random_(256)
                if name == "scales" or not form.four_bit:
                    part -= (part & 127 == 127).byte()  # In e4m3 that is NaN.
        if form.scale_rows > BAND:
            runs = torch.unflatten(parts["scales"], -1, (-1, form.scale_rows // BAND))
            runs[..., 1:] = runs[..., :1]
        return Matrix(form, parts)

    def _inputs(self, count: int, form: MatrixForm) -> Tensor | Fp8Rows:
        x = self._random(count, form.inputs)
        return references.round_to_fp8(x, form.group_size, None) if form.fp8_inputs else x

    def _routing_arguments(self, count: int) -> tuple[Tensor, Tensor, Mixture, Tensor | None]:
        """The last of several tokens is padding."""
        mixture, tokens = self._shape.mixture, torch.arange(count, dtype=torch.int32, device=self._device)
        assert mixture
        bias = self._random(mixture.experts).float() / 8 if mixture.sigmoid else None
        scores = torch.randn(count, mixture.experts, device=self._device)
        return scores, torch.where(tokens == max(1, count - 1), -1, tokens), mixture, bias

    def _attention_case(self, spec: AttentionSpec | LatentAttentionSpec, pages: Tensor, batch: Batch) -> Case:
        qkv = self._qkv(spec, batch)

        def arguments() -> tuple[Any, ...]:
            plan = AttentionPlan.of(self._deployment, self._shape_of(spec), batch)
            assert self._planner
            self._planner(plan)
            return qkv, pages, batch.block_tables, plan

        return Case(arguments, lambda _, qkv, pages, tables, plan: [plan.out])

    def _rotation_case(self, spec: AttentionSpec) -> Case:
        shape, (pages, place, batch_of) = self._shape_of(spec), self._cache(spec, 2, 2 * TOKENS)
        batch, stores = batch_of(_ROTATED_SEGMENTS), spec.shares_kv_of is None
        qkv, rope = self._qkv(spec, batch), self._random(2 * TOKENS, self._shape.rope_of(spec)[1]).float()
        query_norm, key_norm = self._random(2, shape.head_dim).float() if spec.head_norms else (None, None)
        params = AttentionParams(shape, place, rope, query_norm, key_norm if stores else None, stores)

        def outcome(_: None, qkv: Tensor, pages: Tensor, *rest: object) -> list[Tensor]:
            return [qkv[:, : shape.heads], references.read_cache(pages, shape.head_dim, *self._all_places(pages))]

        step = {"int8": 1 / 127, "fp8": _FP8_STEP}.get(self._deployment.cache_dtype, 0.0)
        return Case(lambda: (_copy(qkv), pages.clone(), batch, params, self._shape.norm_eps), outcome, step)

    def _linear_attention_case(self, spans: list[tuple[int, int]]) -> Case:
        net, key_heads = self._shape.delta_net, self._shard.linear_heads.size
        assert net
        segments = [
            Segment(0, *span, samples=True, reads_state=2 * index, writes_state=2 * index + 1)
            for index, span in enumerate(spans)
        ]
        zeros = torch.zeros(1, max(stop for _, stop in spans), dtype=torch.int32, device=self._device)
        batch, heads = make_batch(segments, zeros, zeros, zeros.new_tensor), key_heads * net.group
        qkvz = self._random(len(batch.tokens), net.channels(key_heads) + heads * net.value_dim)
        rates, states = self._random(len(qkvz), 2 * heads), self._random(2 * len(spans), net.state_floats(key_heads))
        sizes = net.taps * net.channels(key_heads), heads, heads, net.value_dim
        convolution, log_decay, step_bias, norm = (self._random(size).float() for size in sizes)
        params = DeltaRuleParams(net, self._shape.norm_eps, convolution, log_decay - 2, step_bias, norm)
        return Case(
            lambda: (batch, states.to(torch.float32, copy=True), qkvz, rates.float(), params),
            lambda out, batch, states, *rest: [out, states],
            1e-2 * (self._dtype.itemsize == 2),  # The chunked form multiplies in TF32.
        )

    def _shape_of(self, spec: AttentionSpec | LatentAttentionSpec) -> AttentionShape:
        return attention_shape(self._shape, self._shard, spec)

    def _cache(
        self, spec: AttentionSpec | LatentAttentionSpec, requests: int, context: int
    ) -> tuple[Tensor, PagesPlace, Callable[[self_check.Segments], Batch]]:
        """One layer's pages, full of random keys and values, their place, and what makes a batch over them."""
        owner = structs.replace(spec, shares_kv_of=None) if isinstance(spec, AttentionSpec) else spec
        shape = structs.replace(self._shape, layers=1, layer_pattern=((owner, self._shape.layer(0)[1]),))
        small = structs.replace(self._deployment, shape=shape, max_num_seqs=requests, max_model_len=context)
        small = self_check.with_blocks_for_every_row(small)
        place = small.cache_layout.ranks[self._rank].places[0]
        data = self_check.nan_cache(small, self._rank, self._device)
        assert isinstance(place, PagesPlace)
        pages = pages_of(KVCache(small, self._rank, data), place)
        values = self._random(len(pages) * BLOCK_TOKENS, place.kind.heads, place.kind.head_dim)
        references.write_cache(pages, *self._all_places(pages), values.float())
        tables = self_check.shuffled_block_tables(small, self._device)
        return pages, place, partial(self_check.make_batch, small, block_tables=tables)

    def _all_places(self, pages: Tensor) -> tuple[Tensor, Tensor]:
        places = torch.arange(len(pages) * BLOCK_TOKENS, device=self._device)
        return places // BLOCK_TOKENS, places % BLOCK_TOKENS

    def _qkv(self, spec: AttentionSpec | LatentAttentionSpec, batch: Batch) -> Tensor:
        """A random `qkv`, with the strides that it has in a step."""
        shape = self._shape_of(spec)
        heads, gates = shape.heads, 0
        if isinstance(spec, AttentionSpec):
            heads, gates = heads + 2 * shape.kv_heads * (spec.shares_kv_of is None), heads * spec.gated
        return self._random(len(batch.tokens), heads + gates, shape.head_dim)[:, :heads]

    def _latents(self) -> Tensor:
        matrices = sublayer_plan(self._shape, self._shard, 0, self._shape.attentions[0]).matrices
        return self._random(TOKENS, matrices["down"].form.outputs)

    def _ticks(self) -> Ticks:
        ticker = Ticker(self._card.pinned(torch.zeros(PROGRESS_FIELDS, dtype=torch.int64)), self._device)
        ticker.counters[TICKS], ticker.counters[FIRST_BAD_TICK], ticker.pending = 6, 3, 1
        return ticker.take()

    def _counted(self, ticks: Ticks) -> list[Tensor]:
        self._card.synchronize()
        return [ticks.counters[TICKS], ticks.published[TICKS].to(self._device)]

    def _random(self, *size: int) -> Tensor:
        return torch.randn(size, dtype=self._dtype, device=self._device)


def _copy(view: Tensor) -> Tensor:
    """Copies a view, keeping its strides."""
    return view.new_empty_strided(view.shape, view.stride()).copy_(view)


def _pure(*arguments: object) -> Case:
    return Case(lambda: arguments)
