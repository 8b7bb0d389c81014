"""A rank's buffers, and each half-layer as a program over them."""

import numpy as np
from torch import Tensor

from rankguard.kernels.cpu import bfloat16, structs
from rankguard.kernels.cpu.library import library
from rankguard.kernels.cpu.structs import HALF_PANEL, PANEL, Floats, Struct, address_of
from rankguard.kernels.cpu.threads import Phase, Program, workspace
from rankguard.kernels.ops import LayerWeights, Matrix, Weights
from rankguard.spec.deployment import ITEM_BYTES, Deployment

RUN_ROWS = 96  # Query rows that share one pass over the keys and values.
INPUTS_IN_CACHE = 2048
ONCE = structs.Rows(count=1), "count"
NO_BIAS = np.zeros(PANEL, np.float32)


class Programs:
    def __init__(self, deployment: Deployment, rank: int, weights: Weights, cache: Tensor) -> None:
        self._deployment, self._rank, self._weights, self._cache = deployment, rank, weights, cache
        self._shape, self._shard = shape, shard = deployment.shape, deployment.shards[rank]
        tokens = deployment.max_step_tokens
        self._residual, self._normed, self.partial = (workspace(tokens, shape.hidden) for _ in range(3))
        self._qkv = workspace(tokens, (shard.heads.size + 2 * shard.kv_heads.size) * shape.head_dim)
        self._attended = workspace(tokens, shard.heads.size * shape.head_dim)
        self._activated = workspace(tokens, shard.columns.size)
        self.partial_logits = workspace(deployment.max_logit_rows, shard.vocab.size)
        self._run_starts = np.empty(tokens + 1, np.int32)
        run_tokens = max(1, RUN_ROWS // shape.queries_per_kv)
        self.step = structs.Step(run_starts=address_of(self._run_starts), run_tokens=run_tokens)
        self.tokens, self.logit_rows, self.sampled_rows = structs.Rows(), structs.Rows(), structs.Rows()
        self.choice = structs.Choice()

        self.embed = self._embed()
        self.attention = [self._attention(index, layer) for index, layer in enumerate(weights.layers)]
        self.mlp = [self._mlp(layer) for layer in weights.layers]
        self.logits = Program(
            self._norm(weights.final_norm, self.logit_rows),
            *self._product(self._normed, weights.head, self.partial_logits, self.logit_rows),
        )
        self.sample = Program(Phase("choose_tokens", self.choice, self.sampled_rows, (self.sampled_rows, "count")))

    def whole_pass(self, exchange: Struct) -> Program:
        """Every program up to the logits, with an all-reduce between each two."""
        all_reduce = Phase("all_reduce_delta", exchange, self.tokens, ONCE)
        phases = [*self.embed.phases, all_reduce]
        for attention, mlp in zip(self.attention, self.mlp, strict=True):
            phases += [*attention.phases, all_reduce, *mlp.phases, all_reduce]
        return Program(*phases, *self.logits.phases)

    def scratch_size(self) -> int:
        """The floats that one thread needs: the most of a product's, attention's and sampling's."""
        shape, rows = self._shape, max(RUN_ROWS, self._shape.queries_per_kv)
        attention = PANEL + rows * (2 * shape.head_dim + structs.SCORE_STRIDE + 2 * structs.WIDEST_VECTOR)
        return max(structs.ROW_BLOCK * PANEL, attention, 3 * (shape.vocab + structs.CANDIDATE_PADDING))

    def _embed(self) -> Program:
        lookup = structs.Lookup(
            matrix=self._packed(self._weights.embedding),
            first_id=self._shard.vocab.start,
            ids=self._shard.vocab.size,
            residual=address_of(self._residual),
            result=address_of(self.partial),
        )
        return Program(
            Phase("plan_runs", self.step, self.tokens, ONCE),
            Phase("look_up_tokens", lookup, self.tokens, (self.tokens, "groups")),
        )

    def _attention(self, index: int, layer: LayerWeights) -> Program:
        heads, kv_heads = self._heads(index, layer), self._shard.kv_heads.size
        return Program(
            self._norm(layer.attention_norm, self.tokens),
            *self._product(self._normed, layer.qkv, self._qkv, self.tokens),
            Phase("write_pages", heads, self.tokens, (self.tokens, "groups"), kv_heads),
            Phase("attend", heads, self.tokens, (self.step, "runs"), kv_heads, uneven=True),
            *self._product(self._attended, layer.output, self.partial, self.tokens),
        )

    def _mlp(self, layer: LayerWeights) -> Program:
        return Program(
            self._norm(layer.mlp_norm, self.tokens),
            *self._product(self._normed, layer.gate_up, self._activated, self.tokens),
            *self._product(self._activated, layer.down, self.partial, self.tokens),
        )

    def _norm(self, weight: Tensor, rows: Struct) -> Phase:
        norm = structs.Norm(
            weight=weight.data_ptr(),
            epsilon=self._shape.norm_eps,
            width=self._shape.hidden,
            residual=address_of(self._residual),
            result=address_of(self._normed),
            logit_rows_only=rows is self.logit_rows,
        )
        return Phase("add_and_normalize", norm, rows, (rows, "groups"))

    def _product(self, source: Floats, matrix: Matrix, result: Floats, rows: Struct) -> list[Phase]:
        """It may overwrite its source."""
        form, packed, width = matrix.form, self._packed(matrix), result.shape[1]
        if (form.inputs, form.outputs) != (source.shape[1], width * (1 + form.gated)):
            raise ValueError(f"{form} does not take {source.shape[1]} columns to {width}")
        product = structs.Product(packed, address_of(source), address_of(result), width, form.gated)
        phases = [Phase("multiply_panels", product, rows, (rows, "blocks"), packed.panel_count)]
        if packed.format == structs.BFLOAT16 and (native := bfloat16.native_bfloat16()):
            product.matrix.multiply = native.address(bfloat16.MULTIPLY)
            phases.insert(0, Phase(bfloat16.ROUND, product, rows, (rows, "groups"), code=native))
        return phases

    def _packed(self, matrix: Matrix) -> Struct:
        form, panels = matrix.form, matrix.parts["panels"]
        format = structs.INT4 if form.group_size else structs.FORMATS[self._deployment.dtype]
        _, panel_count, units, _ = panels.shape
        unit_inputs, unit_bytes = form.group_size or structs.STRANDS, panels.shape[3] * panels.itemsize
        parts = -(-form.inputs // INPUTS_IN_CACHE)
        part_units = -(-units // parts)
        return structs.Packed(
            panels=panels.data_ptr(),
            panel_bytes=units * unit_bytes,
            panel_count=panel_count,
            format=format,
            multiply=library().address(structs.weight_product(format)),
            spacing=form.group_size or panel_count * units * unit_bytes,
            part_inputs=part_units * unit_inputs,
            part_bytes=part_units * unit_bytes,
            inputs=form.inputs,
            bias=matrix.parts["bias"].data_ptr() if form.biased else address_of(NO_BIAS),
            bias_stride=PANEL if form.biased else 0,
        )

    def _heads(self, index: int, layer: LayerWeights) -> Struct:
        shape, shard, cache_dtype = self._shape, self._shard, self._deployment.cache_dtype
        block_bytes, format = self._deployment.block_bytes(self._rank), structs.FORMATS[cache_dtype]
        layer_bytes = block_bytes // shape.layers
        value_width = HALF_PANEL if shape.head_dim % PANEL else PANEL
        return structs.Attention(
            qkv=address_of(self._qkv),
            result=address_of(self._attended),
            rope=self._weights.rope.data_ptr(),
            query_norm=0 if layer.query_norm is None else layer.query_norm.data_ptr(),
            key_norm=0 if layer.key_norm is None else layer.key_norm.data_ptr(),
            epsilon=shape.norm_eps,
            heads=shard.heads.size,
            kv_heads=shard.kv_heads.size,
            head_dim=shape.head_dim,
            head_offset=shard.head_offset,
            queries_per_kv=shape.queries_per_kv,
            window=layer.window,
            cache=self._cache.data_ptr() + index * layer_bytes,
            block_bytes=block_bytes,
            page_bytes=layer_bytes // shard.kv_heads.size,
            format=format,
            item_bytes=ITEM_BYTES[cache_dtype],
            value_width=value_width,
            multiply_keys=library().address(structs.page_product(format, PANEL)),
            multiply_values=library().address(structs.page_product(format, value_width)),
        )
