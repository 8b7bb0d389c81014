"""Requests with extreme values in odd company. Most are valid, so that they reach the ranks."""

import json

from hypothesis import strategies as st

from rankguard.api.anthropic.schemas import MessagesRequest
from rankguard.api.openai.responses.schemas import ResponsesRequest
from rankguard.api.openai.schemas import ChatRequest, CompletionRequest

texts = st.text(max_size=12) | st.sampled_from(["<|im_end|>", "<think>", "</think>", "<tool_call>", "\0", "{{ x }}"])
anything = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | texts | st.sampled_from([2**63, -(2**64), "\ud800"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(texts, inner, max_size=3),
    max_leaves=5,
)
regexes = st.text(r"ab世.*+?|()[]^$\d{1,}/-", max_size=7) | st.sampled_from([r"\d+", "(a|b)*a(a|b){20}", "(?i)é{2}"])
schemas = st.recursive(
    st.sampled_from([{}, {"type": "string"}, {"type": "null"}, {"$ref": "#"}, {"format": "date", "type": "string"}])
    | st.fixed_dictionaries(
        {"type": st.sampled_from(["integer", "number"])},
        optional={
            key: st.integers() | st.floats(allow_nan=False, allow_infinity=False)
            for key in ("minimum", "exclusiveMaximum", "multipleOf")
        },
    )
    | st.fixed_dictionaries({"type": st.just("string")}, optional={"pattern": regexes, "minLength": st.integers(0, 99)})
    | st.fixed_dictionaries({"const": anything}),
    lambda inner: (
        st.fixed_dictionaries({"type": st.just("array"), "items": inner, "minItems": st.integers(0, 9)})
        | st.fixed_dictionaries({"properties": st.dictionaries(texts, inner, max_size=2)})
        | st.dictionaries(st.sampled_from(["anyOf", "allOf", "oneOf"]), st.lists(inner, max_size=2), max_size=1)
    ),
    max_leaves=4,
)
functions = st.fixed_dictionaries(
    {"name": st.just("f") | texts}, optional={"parameters": schemas, "strict": st.booleans()}
)
calls = st.fixed_dictionaries({"function": st.fixed_dictionaries({"name": texts, "arguments": texts | schemas})})
messages = st.fixed_dictionaries(
    {"role": st.sampled_from(["system", "developer", "user", "assistant", "tool"])},
    optional={"content": texts | st.lists(st.fixed_dictionaries({"text": texts})), "tool_calls": st.lists(calls)},
)
names = st.sampled_from(["f", "f", "g"]) | texts
parts = st.lists(st.fixed_dictionaries({"text": texts}), max_size=2)
SWITCHES = (
    "stream ignore_eos skip_special_tokens include_stop_str_in_output return_token_ids return_tokens_as_token_ids "
    "add_special_tokens continue_final_message parallel_tool_calls include_reasoning"
)


def _within(low, high):
    return st.floats(low, high) | st.sampled_from([low, high, 1e-45, 1e-38, 1e-3, 1 - 1e-16])


def _fields(ids):
    return dict.fromkeys(SWITCHES.split(), st.booleans()) | {
        "temperature": _within(0, 1e6),
        "top_p": _within(0, 1),
        "min_p": _within(0, 1),
        "top_k": st.integers(-1, 2**63 - 1) | ids,
        "repetition_penalty": _within(1e-3, 1e3),
        "presence_penalty": _within(-2, 2),
        "frequency_penalty": _within(-2, 2),
        "seed": st.integers(-(2**63), 2**64 - 1),
        "n": st.integers(1, 3),
        "min_tokens": st.integers(0, 4),
        "logit_bias": st.dictionaries(ids.map(str), _within(-1e308, 1e308), max_size=4),
        "stop": texts | st.lists(texts, max_size=3),
        "stop_token_ids": st.lists(ids, max_size=4) | ids.map(lambda count: list(range(count))),
        "cache_salt": texts,
        "stream_options": st.just({"include_usage": True, "continuous_usage_stats": True}),
        "guided_json": schemas,
        "guided_regex": regexes,
        "guided_choice": st.lists(texts, max_size=3),
        "guided_grammar": regexes.map('root ::= "a" '.__add__) | regexes.map("start: /{}/".format),
        "tools": st.lists(st.fixed_dictionaries({"function": functions}), max_size=2),
        "tool_choice": st.sampled_from(["auto", "none", "required", {"function": {"name": "f"}}]),
        "chat_template_kwargs": st.dictionaries(texts | st.just("range"), anything, max_size=2),
    }


def odd_requests(vocabulary_size):
    """Draws a path and a body."""
    ids = st.integers(0, vocabulary_size - 1)
    prompts = texts | st.lists(ids, min_size=1, max_size=70)
    completions = st.fixed_dictionaries(
        {"prompt": prompts | st.lists(prompts, max_size=3), "max_tokens": st.integers(0, 12)},
        optional={"echo": st.booleans(), "logprobs": st.integers(0, 20)},
    )
    chats = st.fixed_dictionaries(
        {"messages": st.lists(messages, min_size=1, max_size=3), "max_tokens": st.integers(1, 12)},
        optional={"logprobs": st.just(True), "top_logprobs": st.sampled_from([0, 0, 20])},
    )
    routes = [("/v1/completions", completions), ("/v1/chat/completions", chats)] * 4 + [
        ("/tokenize", completions | chats),
        ("/detokenize", st.fixed_dictionaries({"tokens": st.lists(ids)})),
    ]
    fields = _fields(ids)
    known = sorted({*CompletionRequest.__dataclass_fields__, *ChatRequest.__dataclass_fields__})
    spoilable = [name for name in known if not name.startswith("max_")]  # Answers stay short.

    @st.composite
    def requests(draw):
        path, bodies = draw(st.sampled_from(routes))
        body = draw(bodies)
        for name in draw(st.lists(st.sampled_from(sorted(fields)), min_size=2, max_size=10)):
            body[name] = draw(fields[name])
        if draw(st.integers(0, 4)) == 4:
            body[draw(st.sampled_from(spoilable))] = draw(anything)
        return path, json.dumps(body).encode()

    return requests()


def _typed(kind, required=None, **optional):
    return st.fixed_dictionaries({"type": st.just(kind)} | (required or {}), optional=optional)


def _some(values):
    return st.lists(values, min_size=1, max_size=3)


def _responses():
    """The fields that a body needs, and those that may be added."""
    roles = st.sampled_from(["system", "developer", "user", "assistant"])
    items = (
        _typed("message", {"role": roles}, content=texts | parts)
        | _typed("reasoning", summary=parts, content=parts)
        | _typed("function_call", {"name": names}, arguments=texts | schemas, call_id=texts, namespace=names)
        | _typed("function_call_output", output=texts | parts, call_id=texts)
    )
    function = _typed("function", {"name": names}, parameters=schemas, strict=st.booleans(), description=texts)
    namespace = _typed("namespace", {"name": names, "description": texts, "tools": _some(function)})
    named = _typed("function", {"name": names})
    allowed = _typed("allowed_tools", {"tools": _some(named), "mode": st.sampled_from(["auto", "required"])})
    formats = _typed("json_object") | _typed("json_schema", {"name": texts, "schema": schemas})
    return {"input": texts | _some(items), "max_output_tokens": st.integers(1, 12)}, {
        "instructions": texts,
        "tools": _some(function | namespace | _typed("web_search")),
        "tool_choice": st.sampled_from(["auto", "none", "required"]) | named | allowed,
        "text": st.fixed_dictionaries({"format": formats}),
        "reasoning": st.fixed_dictionaries({"effort": st.sampled_from(["none", "high"])}),
        "metadata": st.dictionaries(texts, texts, max_size=2),
    }


def _messages():
    text = _typed("text", {"text": texts})
    said = text | _typed("tool_result", tool_use_id=texts, content=texts | parts)
    answered = text | _typed("thinking", thinking=texts) | _typed("tool_use", {"name": names}, id=texts, input=schemas)
    turns = [
        st.fixed_dictionaries({"role": st.just(role), "content": texts | st.lists(blocks, max_size=3)})
        for role, blocks in [("user", said), ("assistant", answered), ("system", text)]
    ]
    tool = st.fixed_dictionaries({"name": names}, optional={"input_schema": schemas, "strict": st.booleans()})
    choice = {"type": st.sampled_from(["auto", "any", "tool", "none"]), "name": names}
    return {"messages": _some(st.one_of(turns)), "max_tokens": st.integers(1, 12)}, {
        "system": texts | parts,
        "tools": _some(tool),
        "tool_choice": st.fixed_dictionaries(choice | {"disable_parallel_tool_use": st.booleans()}),
        "thinking": _typed("adaptive") | _typed("disabled"),
        "output_config": st.fixed_dictionaries({"format": _typed("json_schema", {"schema": schemas})}),
        "stop_sequences": st.lists(texts, max_size=3),
    }


def odd_agent_requests(vocabulary_size):
    """As `odd_requests`, for the routes of agents. Their bodies are deep, so a value at any depth may be spoiled."""
    shared = _fields(st.integers(0, vocabulary_size - 1))
    routes = [("/v1/responses", ResponsesRequest, *_responses()), ("/v1/messages", MessagesRequest, *_messages())]
    routes = [*routes, *routes, ("/v1/messages/count_tokens", MessagesRequest, *_messages())]

    @st.composite
    def requests(draw):
        path, kind, needed, own = draw(st.sampled_from(routes))
        known = sorted(kind.__dataclass_fields__.keys() - {"max_tokens", "max_output_tokens"})  # Answers stay short.
        fields = {name: shared[name] for name in known if name in shared and name != "n"} | own
        body = draw(st.fixed_dictionaries(needed | {"stream": st.booleans()}))
        for group in (own, fields):
            for name in draw(st.lists(st.sampled_from(sorted(group)), max_size=4)):
                body[name] = draw(fields[name])
        body = json.loads(json.dumps(body))  # The strategies' constants are not ours to spoil.
        if draw(st.integers(0, 2)) == 2:
            holder, key = body, draw(st.sampled_from(known) | st.sampled_from([key for key in known if key in body]))
            inner = body.get(key)
            while inner and isinstance(inner, dict | list) and draw(st.integers(0, 3)):
                keys = list(inner) if isinstance(inner, dict) else range(len(inner))
                holder, key = inner, draw(st.sampled_from(keys))
                inner = holder[key]
            holder[key] = draw(anything)
        return path, json.dumps(body).encode()

    return requests()
