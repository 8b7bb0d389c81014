"""The checkpoint's tensors, and the part of each that a rank holds."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

from msgspec import structs

from rankguard.spec.errors import SetupError
from rankguard.spec.matrix_form import BAND, MatrixForm
from rankguard.spec.model_shape import AttentionSpec, ExpertsSpec, MlpSpec, ModelShape, SublayerSpec, shortest_pattern
from rankguard.spec.sharding import Shard, Span, split
from rankguard.spec.weight_formats import Dense, Projection, WeightFormat

ROUTER_FORMAT = Dense(always_float32=True)  # Rounding would change which experts are chosen.


class VectorPlan(NamedTuple):
    """A norm's weight or a router's bias, which is never split. It is held as (stored + offset) * factor."""

    name: str
    size: int
    offset: float = 0.0
    factor: float = 1.0


@dataclass(frozen=True)
class MatrixPlan:
    """One of a rank's matrices: some outputs of each of these projections, stacked, over the same inputs."""

    slices: list[tuple[Projection, slice]]
    inputs: slice
    gated: bool = False
    experts: int = 0  # With any, the names have {} for an expert's number.

    @property
    def form(self) -> MatrixForm:
        first, inputs = self.slices[0][0], self.inputs
        sizes = sum(rows.stop - rows.start for _, rows in self.slices), inputs.stop - inputs.start
        # The ranks' products are summed, so only the rank with the first inputs adds the bias.
        biased = first.biased and inputs.start == 0
        return MatrixForm(*sizes, *first.format.packed(inputs), biased, self.gated, self.experts)

    def expert(self, index: int) -> "MatrixPlan":
        """A plain matrix is its own expert 0."""
        slices = [(whole._replace(name=whole.name.format(index)), rows) for whole, rows in self.slices]
        return replace(self, slices=slices, experts=0)


def vocabulary_matrix(name: str, shape: ModelShape, shard: Shard) -> MatrixPlan:
    whole = Projection(name, shape.vocab, shape.hidden, Dense())
    return MatrixPlan([(whole, shard.vocab.scaled())], slice(0, shape.hidden))


def final_norm(shape: ModelShape) -> VectorPlan:
    """It carries the logits' scale, since the head may be the embedding too."""
    return VectorPlan(f"{shape.names.final_norm}.weight", shape.hidden, shape.norm_offset, shape.logit_scale)


def sublayer_plan(
    shape: ModelShape, shard: Shard, layer: int, spec: SublayerSpec
) -> tuple[dict[str, MatrixPlan], dict[str, VectorPlan]]:
    """By the names that runtime/weights/loader.py asks for them."""
    prefix, hidden = f"{shape.names.layers}.{layer}.", slice(0, shape.hidden)
    formats = {"router": ROUTER_FORMAT, **dict(spec.formats)}
    matrices: dict[str, MatrixPlan] = {}

    def projection(key: str, name: str, outputs: int, inputs: int, biased: bool = False) -> Projection:
        return Projection(prefix + name, outputs, inputs, formats.get(key, shape.weight_format), biased)

    def add_mlp(kind: str, names: list[str], width: int, held: Span, biased: bool = False, experts: int = 0) -> None:
        gate_up = [
            (projection(f"{kind}gate_up", name, width, shape.hidden, biased), held.scaled()) for name in names[:2]
        ]
        down = projection(f"{kind}down", names[2], shape.hidden, width, biased)
        matrices[f"{kind}gate_up"] = MatrixPlan(gate_up, hidden, gated=True, experts=experts)
        matrices[f"{kind}down"] = MatrixPlan([(down, hidden)], held.scaled(), experts=experts)

    def norms(size: int, **names: str | None) -> dict[str, VectorPlan]:
        return {
            key: VectorPlan(f"{prefix}{name}.weight", size, shape.norm_offset) for key, name in names.items() if name
        }

    vectors = norms(shape.hidden, norm=spec.norm, result_norm=spec.result_norm)
    match spec:
        case AttentionSpec():
            queries = shape.heads * shape.head_dim, shard.heads.scaled(shape.head_dim)
            keys = shape.kv_heads * shape.head_dim, shard.kv_heads.scaled(shape.head_dim)
            parts = zip(spec.qkv, (queries, keys, keys), strict=True)
            qkv = [(projection("qkv", name, size, shape.hidden, spec.qkv_bias), rows) for name, (size, rows) in parts]
            output = projection("output", spec.output, shape.hidden, queries[0], spec.output_bias)
            matrices |= {"qkv": MatrixPlan(qkv, hidden), "output": MatrixPlan([(output, hidden)], queries[1])}
            if spec.head_norms:
                vectors |= norms(shape.head_dim, query_norm=spec.head_norms[0], key_norm=spec.head_norms[1])
        case MlpSpec():
            add_mlp("", [*spec.gate_up, spec.down], shape.intermediate, shard.columns, spec.bias)
        case ExpertsSpec():
            mixture = shape.mixture
            assert mixture
            router = projection("router", spec.router, mixture.experts, shape.hidden)
            matrices["router"] = MatrixPlan([(router, slice(0, mixture.experts))], hidden)
            names = [f"{spec.experts}.{{}}.{name}" for name in spec.projections]
            add_mlp("", names, mixture.width, shard.expert_columns, experts=mixture.experts)
            if mixture.shared_width:
                names = [f"{spec.shared}.{name}" for name in spec.projections]
                add_mlp("shared_", names, mixture.shared_width, shard.shared_columns)
            if mixture.sigmoid:
                vectors["router_bias"] = VectorPlan(prefix + spec.router_bias, mixture.experts)
    return matrices, vectors


def distinct_forms(shape: ModelShape, shard: Shard) -> list[MatrixForm]:
    """Of the sublayers' matrices."""
    plans = (sublayer_plan(shape, shard, 0, spec)[0] for layer in shape.distinct_layers for spec in layer)
    return list(dict.fromkeys(matrix.form for plan in plans for matrix in plan.values()))


def with_formats(shape: ModelShape, format_of: Callable[[Projection], WeightFormat]) -> ModelShape:
    """Gives each matrix of the sublayers its own format. A layer's first expert speaks for the others."""
    (whole,) = split(shape, 1)

    def chosen(plan: MatrixPlan) -> WeightFormat:
        (first, format), *rest = [(part, format_of(part)) for part, _ in plan.expert(0).slices]
        for other, other_format in rest:
            if other_format != format:
                raise SetupError(f"{first.name} and {other.name} are quantized differently, which is not supported")
        if format != Dense() and (first.outputs % BAND or first.inputs % BAND):
            sizes = [first.outputs, first.inputs]
            raise SetupError(f"{first.name} is quantized, so its sizes {sizes} must be multiples of {BAND}")
        return format

    def exceptions(layer: int, spec: SublayerSpec) -> tuple[tuple[str, WeightFormat], ...]:
        plans = sublayer_plan(shape, whole, layer, spec)[0]
        formats = ((key, chosen(plan)) for key, plan in plans.items() if key != "router")
        return tuple((key, format) for key, format in formats if format != shape.weight_format)

    layers = []
    for index in range(shape.layers):
        attention, mlp = shape.layer(index)
        attention = structs.replace(attention, formats=exceptions(index, attention))
        layers.append((attention, structs.replace(mlp, formats=exceptions(index, mlp))))
    return structs.replace(shape, layer_pattern=shortest_pattern(layers))
