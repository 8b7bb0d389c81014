from rankguard.spec.checkpoint.config import Experts
from rankguard.spec.families import granite
from rankguard.spec.model_shape import ExpertsSpec, Layer, Mixture, TensorNames

_EXPERTS = ExpertsSpec(
    router="block_sparse_moe.router.layer",
    experts="block_sparse_moe.experts",
    fused=("block_sparse_moe.input_linear", "block_sparse_moe.output_linear"),
)


class Family(granite.Family, kw_only=True):
    architecture = "GraniteMoeForCausalLM"
    names = TensorNames(
        aliases=(
            (".router.weight", ".router.layer.weight"),
            (".experts.gate_up_proj", ".input_linear"),
            (".experts.down_proj", ".output_linear"),
        )
    )
    num_local_experts: Experts = 8
    num_experts_per_tok: Experts = 2

    def layer(self, index: int) -> Layer:
        return super().layer(index)[0], _EXPERTS

    def mixture(self) -> Mixture:
        return Mixture(experts=self.num_local_experts, top_k=self.num_experts_per_tok, width=self.intermediate_size)
