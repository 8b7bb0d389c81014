from rankguard.spec.families import deepseek_v3


class Family(deepseek_v3.Family, kw_only=True):
    """DeepSeek's architecture under another `model_type`."""
