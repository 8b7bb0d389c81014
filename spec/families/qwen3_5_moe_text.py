from typing import ClassVar

from rankguard.spec.checkpoint.config import Experts, Size
from rankguard.spec.families import qwen3_5_text
from rankguard.spec.model_shape import ExpertsSpec, Layer, Mixture


class Family(qwen3_5_text.Family, kw_only=True):
    architecture = "Qwen3_5MoeForCausalLM"
    other_types: ClassVar[tuple[str, ...]] = ("qwen3_5_moe",)
    intermediate_size: Size = 5632  # Only for layers with no experts, which Qwen3-Next may have.
    num_key_value_heads: Size | None = 2
    num_experts: Experts = 256
    num_experts_per_tok: Experts = 8
    moe_intermediate_size: Size = 512
    shared_expert_intermediate_size: Size = 512

    def layer(self, index: int) -> Layer:
        return super().layer(index)[0], ExpertsSpec(shared="mlp.shared_expert")

    def mixture(self) -> Mixture:
        return Mixture(
            experts=self.num_experts,
            top_k=self.num_experts_per_tok,
            width=self.moe_intermediate_size,
            shared_width=self.shared_expert_intermediate_size,
            gates_shared=True,
        )
