"""The bodies of requests. They are checked against these types, and the OpenAPI document is made from them."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from rankguard.api import limits

TokenId = Annotated[int, Meta(ge=0, lt=2**31)]
Count = Annotated[int, Meta(ge=0, lt=2**31)]
PositiveCount = Annotated[int, Meta(ge=1, lt=2**31)]
Penalty = Annotated[float, Meta(ge=-2, le=2)]
StopString = Annotated[str, Meta(max_length=limits.MAX_STOP_CHARACTERS)]


# Fields of OpenAI or vLLM that would change the answer and that we lack, each with the values that change nothing.
REFUSED_FIELDS: dict[str, tuple[object, ...]] = {
    "allowed_token_ids": (),
    "audio": (),
    "bad_words": ([],),
    "chat_template": (),
    "ec_transfer_params": ({},),
    "function_call": ("none",),
    "functions": ([],),
    "guided_whitespace_pattern": (),
    "kv_transfer_params": ({},),
    "logits_processors": ([],),
    "logprob_token_ids": ([],),
    "modalities": (["text"],),
    "prompt_embeds": (),
    "prompt_logprobs": (),
    "repetition_detection": (),
    "return_prompt_text": (False,),
    "return_weight_versions": (False,),
    "structural_tag": (),
    "suffix": ("",),
    "thinking_token_budget": (-1,),
    "truncate_prompt_tokens": (),
    "use_beam_search": (False,),
    "vllm_xargs": ({},),
    "web_search_options": (),
}


class StreamOptions(Struct):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class NamedSchema(Struct):
    schema: dict[str, Any] | None = None


class ResponseFormat(Struct):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None


class StructuredOutputs(Struct):
    json: dict[str, Any] | str | None = None
    json_object: bool | None = None
    regex: str | None = None
    choice: list[str] | None = None
    grammar: str | None = None
    structural_tag: None = None
    whitespace_pattern: None = None
    disable_any_whitespace: bool | None = None
    disable_additional_properties: bool | None = None  # Refused when true.


class SamplingDefaults(Struct, kw_only=True):
    """The fields that generation_config.json fills when a request leaves them out."""

    temperature: Annotated[float, Meta(ge=0, le=1e6)] | None = None
    top_p: Annotated[float, Meta(gt=0, le=1)] | None = None
    top_k: Annotated[int, Meta(ge=-1, le=2**63 - 1)] | None = None
    min_p: Annotated[float, Meta(ge=0, le=1)] | None = None
    repetition_penalty: Annotated[float, Meta(ge=1e-3, le=1e3)] | None = None
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None


class GenerationConfig(SamplingDefaults, kw_only=True):
    max_new_tokens: PositiveCount | None = None


class GenerationRequest(SamplingDefaults, kw_only=True):
    model: str = ""
    n: Annotated[int, Meta(ge=1, le=limits.MAX_N)] = 1
    best_of: PositiveCount | None = None
    max_tokens: Count | None = None
    max_completion_tokens: PositiveCount | None = None
    min_tokens: Count = 0
    seed: int | None = None
    logit_bias: dict[str, float] = {}
    stop: StopString | Annotated[list[StopString], Meta(max_length=limits.MAX_STOP_STRINGS)] = []
    stop_token_ids: Annotated[list[TokenId], Meta(max_length=limits.MAX_STOP_TOKEN_IDS)] = []
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    stream: bool = False
    stream_options: StreamOptions | None = None
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False
    cache_salt: Annotated[str, Meta(max_length=limits.MAX_SALT_CHARACTERS)] = ""
    request_id: Annotated[str, Meta(max_length=256)] = ""
    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None
    guided_json: dict[str, Any] | str | None = None
    guided_regex: str | None = None
    guided_choice: list[str] | None = None
    guided_grammar: str | None = None


class CompletionRequest(GenerationRequest, kw_only=True):
    prompt: str | list[TokenId | str | list[TokenId]]
    add_special_tokens: bool = True
    echo: bool = False
    logprobs: Count | None = None


class TextPart(Struct):
    type: Literal["text", "input_text", "output_text", "refusal"] = "text"
    text: str | None = None
    refusal: str | None = None


class CalledFunction(Struct):
    name: str
    arguments: str | dict[str, Any] | None = None


class ToolCall(Struct):
    function: CalledFunction
    id: str | None = None
    type: Literal["function"] | None = None


class Message(Struct):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[str | TextPart] | None = None
    name: str | None = None
    tool_calls: list[ToolCall] | None = None
    tool_call_id: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tools: list[dict[str, Any]] | None = None  # Refused unless empty.


class Function(Struct):
    name: Annotated[str, Meta(min_length=1)]
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class Tool(Struct):
    function: Function
    type: Literal["function"] = "function"


class Conversation(Struct, kw_only=True):
    """What a chat template is given. Tools stay as they were written, since templates print them."""

    messages: list[Message] = []
    tools: Annotated[list[dict[str, Any]], Meta(max_length=limits.MAX_TOOLS)] = []
    documents: list[dict[str, Any]] | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    chat_template_kwargs: dict[str, Any] = {}
    reasoning_effort: str | None = None


class ChatRequest(GenerationRequest, kw_only=True):
    messages: list[Message]
    tools: Annotated[list[dict[str, Any]], Meta(max_length=limits.MAX_TOOLS)] = []
    documents: list[dict[str, Any]] | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    chat_template_kwargs: dict[str, Any] = {}
    reasoning_effort: str | None = None
    add_special_tokens: bool = False
    echo: bool = False
    logprobs: bool = False
    top_logprobs: Count = 0
    tool_choice: Literal["auto", "none", "required"] | Tool = "auto"
    parallel_tool_calls: bool = True
    include_reasoning: bool = True


class TokenizeRequest(Conversation, kw_only=True):
    """Has either `prompt` or `messages`."""

    model: str = ""
    prompt: str | None = None
    add_special_tokens: bool | None = None
    return_token_strs: bool = False


class DetokenizeRequest(Struct, kw_only=True):
    model: str = ""
    tokens: list[TokenId]
