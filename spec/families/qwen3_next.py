from msgspec.structs import replace

from rankguard.spec.checkpoint.config import Experts, Size
from rankguard.spec.families import qwen3_5_moe_text
from rankguard.spec.model_shape import Layer, LinearAttentionSpec, Mixture, MlpSpec


class Family(qwen3_5_moe_text.Family, kw_only=True):
    architecture = "Qwen3NextForCausalLM"
    other_types = ()
    num_experts: Experts = 512
    num_experts_per_tok: Experts = 10
    norm_topk_prob: bool = True
    decoder_sparse_step: Size = 1
    mlp_only_layers: list[int] | None = None

    def layer(self, index: int) -> Layer:
        attention, experts = super().layer(index)
        if isinstance(attention, LinearAttentionSpec):
            attention = replace(attention, by_key_head=True)
        is_dense = index in (self.mlp_only_layers or ()) or (index + 1) % self.decoder_sparse_step
        return attention, MlpSpec() if is_dense else experts

    def mixture(self) -> Mixture:
        return replace(super().mixture(), normalized=self.norm_topk_prob)
