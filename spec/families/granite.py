from msgspec.structs import replace

from rankguard.spec.checkpoint.config import Positive
from rankguard.spec.families import llama
from rankguard.spec.model_shape import ModelShape


class Family(llama.Family, kw_only=True):
    architecture = "GraniteForCausalLM"
    embedding_multiplier: Positive = 1.0
    attention_multiplier: Positive = 1.0
    residual_multiplier: Positive = 1.0
    logits_scaling: Positive = 1.0

    def shape(self) -> ModelShape:
        return replace(
            super().shape(),
            embedding_scale=self.embedding_multiplier,
            attention_scale=self.attention_multiplier,
            residual_scale=self.residual_multiplier,
            logit_scale=1 / self.logits_scaling,
        )
