from rankguard.spec.checkpoint.config import ACTIVATIONS, Config, Layers, Size
from rankguard.spec.model_shape import AttentionSpec, Layer, MlpSpec


class Family(Config, kw_only=True):
    architecture = "LlamaForCausalLM"
    activations = tuple(ACTIVATIONS)
    # A multimodal checkpoint leaves out the sizes that have these values.
    num_hidden_layers: Layers = 32
    hidden_size: Size = 4096
    num_attention_heads: Size = 32
    intermediate_size: Size = 11008
    vocab_size: Size = 32000
    max_position_embeddings: Size = 2048
    attention_bias: bool = False
    mlp_bias: bool = False

    def layer(self, index: int) -> Layer:
        return AttentionSpec(qkv_bias=self.attention_bias, output_bias=self.attention_bias), MlpSpec(bias=self.mlp_bias)
