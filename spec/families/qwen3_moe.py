from typing import Any

from rankguard.spec.checkpoint.config import Experts, Size
from rankguard.spec.families import qwen3
from rankguard.spec.model_shape import ExpertsSpec, Layer, Mixture


class Family(qwen3.Family, kw_only=True):
    architecture = "Qwen3MoeForCausalLM"
    other_types = ("qwen3_vl_moe_text",)
    head_dim: Size | None = None
    num_key_value_heads: Size | None = 4
    num_experts: Experts = 128
    num_local_experts: Experts | None = None  # transformers 5's name for `num_experts`.
    num_experts_per_tok: Experts = 8
    moe_intermediate_size: Size = 768
    norm_topk_prob: bool = False
    decoder_sparse_step: Size = 1
    mlp_only_layers: list[int] | None = None

    @classmethod
    def as_other_type(cls, model_type: str, entries: dict[str, Any]) -> dict[str, Any]:
        """Qwen3-VL's router always normalizes, and reads no entry for it."""
        sizes = {"num_key_value_heads": 16, "num_experts": 60, "num_experts_per_tok": 4, "moe_intermediate_size": 1408}
        return sizes | super().as_other_type(model_type, entries) | {"norm_topk_prob": True}

    def window(self, index: int, first_windowed: int = 0) -> int:
        return (self.sliding_window or 0) * self.use_sliding_window

    def layer(self, index: int) -> Layer:
        attention, mlp = super().layer(index)
        is_dense = index in (self.mlp_only_layers or ()) or (index + 1) % self.decoder_sparse_step
        return attention, mlp if is_dense else ExpertsSpec()

    def mixture(self) -> Mixture:
        return Mixture(
            experts=self.num_local_experts or self.num_experts,
            top_k=self.num_experts_per_tok,
            width=self.moe_intermediate_size,
            normalized=self.norm_topk_prob,
        )
