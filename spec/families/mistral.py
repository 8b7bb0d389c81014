from rankguard.spec.checkpoint.config import Size, Window
from rankguard.spec.families import llama
from rankguard.spec.model_shape import AttentionSpec, Layer, MlpSpec


class Family(llama.Family, kw_only=True):
    architecture = "MistralForCausalLM"
    intermediate_size: Size = 14336
    max_position_embeddings: Size = 131072
    num_key_value_heads: Size | None = 8
    sliding_window: Window | None = 4096

    def layer(self, index: int) -> Layer:
        return AttentionSpec(window=self.window(index)), MlpSpec()
