from rankguard.spec.checkpoint.config import Config, Size
from rankguard.spec.model_shape import AttentionSpec, Layer, MlpSpec


class Family(Config, kw_only=True):
    architecture = "LlamaForCausalLM"
    max_position_embeddings: Size = 2048
    attention_bias: bool = False
    mlp_bias: bool = False

    def layer(self, index: int) -> Layer:
        return AttentionSpec(qkv_bias=self.attention_bias, output_bias=self.attention_bias), MlpSpec(bias=self.mlp_bias)
