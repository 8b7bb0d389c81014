"""The checkpoint's tensors, and the part of each that a rank holds."""

from rankguard.spec.model_shape import AttentionSpec, MlpSpec, ModelShape
from rankguard.spec.sharding import Shard
from rankguard.spec.weight_formats import Dense, MatrixForm, Projection


class MatrixPlan:
    """One of a rank's matrices: some outputs of each of these projections, stacked, over the same inputs."""

    def __init__(self, slices: list[tuple[Projection, slice]], inputs: slice, *, gated: bool = False) -> None:
        self.slices, self.inputs = slices, inputs
        first, outputs = slices[0][0], sum(rows.stop - rows.start for _, rows in slices)
        # The ranks' products are summed, so only the rank with the first inputs adds the bias.
        biased = first.biased and inputs.start == 0
        self.form = MatrixForm(outputs, inputs.stop - inputs.start, first.format.packed_group(inputs), biased, gated)


def vocabulary_matrix(name: str, shape: ModelShape, shard: Shard) -> MatrixPlan:
    whole = Projection(name, shape.vocab, shape.hidden, Dense())
    return MatrixPlan([(whole, shard.vocab.scaled())], slice(0, shape.hidden))


def sublayer_plan(
    shape: ModelShape, shard: Shard, layer: int, spec: AttentionSpec | MlpSpec
) -> tuple[dict[str, MatrixPlan], dict[str, tuple[str, int]]]:
    """By their fields in runtime/decoder.py: the matrices, and the name and size of each norm, which is never split."""
    prefix, hidden = f"{shape.names.layers}.{layer}.", slice(0, shape.hidden)

    def from_hidden(name: str, outputs: int, rows: slice, biased: bool) -> tuple[Projection, slice]:
        return Projection(prefix + name, outputs, shape.hidden, shape.weight_format, biased), rows

    def to_hidden(name: str, inputs: int, held: slice, biased: bool) -> MatrixPlan:
        whole = Projection(prefix + name, shape.hidden, inputs, shape.weight_format, biased)
        return MatrixPlan([(whole, hidden)], held)

    norms = {"norm": (prefix + spec.norm, shape.hidden)}
    match spec:
        case AttentionSpec():
            queries = shape.heads * shape.head_dim, shard.heads.scaled(shape.head_dim)
            keys = shape.kv_heads * shape.head_dim, shard.kv_heads.scaled(shape.head_dim)
            parts = zip(spec.qkv, (queries, keys, keys), strict=True)
            qkv = MatrixPlan([from_hidden(name, *part, spec.qkv_bias) for name, part in parts], hidden)
            for field, name in zip(("query_norm", "key_norm"), spec.head_norms or (), strict=False):
                norms[field] = prefix + name, shape.head_dim
            return {"qkv": qkv, "output": to_hidden(spec.output, *queries, spec.output_bias)}, norms
        case MlpSpec():
            columns = shape.intermediate, shard.columns.scaled()
            gate_up = MatrixPlan([from_hidden(name, *columns, spec.bias) for name in spec.gate_up], hidden, gated=True)
            return {"gate_up": gate_up, "down": to_hidden(spec.down, *columns, spec.bias)}, norms
