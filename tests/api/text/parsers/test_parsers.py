from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rankguard.api.events import CallStart, Text
from rankguard.api.query import Function, ToolUse
from rankguard.api.text.parsers.formats import CALL_PARSERS, REASONING_PARSERS

many = settings(max_examples=500)
F = '{"name": "f", "arguments": {"a": [1, {"b": "}</tool_call>\\""}]}}'
F_CALL = ("f", '{"a": [1, {"b": "}</tool_call>\\""}]}')


def calls_in(style, fragments):
    parser, content, calls = CALL_PARSERS[style](ToolUse("auto", [Function("f"), Function("g")])), "", []
    for place, text in enumerate([*fragments, ""]):
        for event in parser.feed(text, place == len(fragments)):
            if isinstance(event, Text):
                content += event.text
            elif isinstance(event, CallStart):
                assert event.index == len(calls)
                calls.append((event.name, ""))
            else:
                assert event.index == len(calls) - 1
                calls[-1] = (calls[-1][0], calls[-1][1] + event.text)
    return content, calls


def reasoning_in(start, fragments):
    parser = REASONING_PARSERS["qwen3"](start)
    parts = [parser.feed(text, place == len(fragments)) for place, text in enumerate([*fragments, ""])]
    return tuple(map("".join, zip(*parts, strict=True)))


@pytest.mark.parametrize(
    ("style", "text", "content", "calls"),
    [
        ("hermes", " Just <tool words \n", " Just <tool words \n", []),
        ("hermes", f"<tool_call>\n{F}\n</tool_call>", "", [F_CALL]),
        ("hermes", f"Wait.\n<tool_call>{F}</tool_call>\n<tool_call>{F}</tool_call>\n", "Wait.", [F_CALL, F_CALL]),
        ("hermes", f"Before <tool_call>{F}</tool_call> after.", "Before after.", [F_CALL]),
        ("hermes", f"<tool_call>{F}", "", [F_CALL]),
        ("hermes", f"<tool_call>{F[:-1]}\n</tool_call>", "", [F_CALL]),
        ("hermes", '<tool_call>{"arguments":{"x":"é"},"name":"g"}</tool_call>', "", [("g", '{"x": "é"}')]),
        ("hermes", '<tool_call>{"name": "g"}</tool_call>', "", [("g", "{}")]),
        ("hermes", '<tool_call>{"name": "g", "arguments": "{\\"x\\": 1}"}</tool_call>', "", [("g", '{"x": 1}')]),
        ("hermes", '<tool_call>{"name": "g", "arguments": {"x": 1', "", [("g", '{"x": 1')]),
        ("hermes", '<tool_call>{"name": "g', '<tool_call>{"name": "g', []),
        ("hermes", "<tool_call> no </tool_call>", "<tool_call> no </tool_call>", []),
        ("hermes", "<tool_call>{oops}</tool_call>", "<tool_call>{oops}</tool_call>", []),
        ("llama3_json", '<|python_tag|>{"name": "g", "parameters": {"x": 1}}', "", [("g", '{"x": 1}')]),
        ("llama3_json", f"\n{F}; {F}\n", "", [F_CALL, F_CALL]),
        ("llama3_json", '{"name": "Bob", "parameters": {}}', '{"name": "Bob", "parameters": {}}', []),
        ("llama3_json", '{"name": "f"}', '{"name": "f"}', []),
        ("llama3_json", f"Try {F}", f"Try {F}", []),
    ],
)
def test_tool_calls_whole_and_letter_by_letter(style, text, content, calls):
    assert calls_in(style, [text]) == calls_in(style, list(text)) == (content, calls)


@pytest.mark.parametrize(
    ("start", "text", "reasoning", "content"),
    [
        ("undecided", "<think>\nHm.</think>\n\nYes.", "\nHm.", "\n\nYes."),
        ("undecided", " Yes <think>.", "", " Yes <think>."),
        ("undecided", "<thi", "", "<thi"),
        ("undecided", "<think>Hm </th", "Hm </th", ""),
        ("inside", "Hm.</think>Yes</think>", "Hm.", "Yes</think>"),
        ("inside", "\n<think>Hm.</think>Yes", "Hm.", "Yes"),
        ("past", "<think>a</think>", "", "<think>a</think>"),
    ],
)
def test_reasoning_whole_and_letter_by_letter(start, text, reasoning, content):
    assert reasoning_in(start, [text]) == reasoning_in(start, list(text)) == (reasoning, content)


@pytest.mark.parametrize(
    ("prompt", "parser", "continued", "start"),
    [
        ("user: what is <think>? assistant:", "qwen3", "", "undecided"),
        ("assistant:<think>\n", "qwen3", "", "inside"),
        ("assistant:<think>\n\n</think>\n\n", "qwen3", "", "past"),
        ("assistant:", "deepseek_r1", "", "inside"),
        ("assistant:<think>So", "qwen3", "<think>So", "inside"),
        ("assistant:The answer", "deepseek_r1", "The answer", "past"),
    ],
)
def test_the_prompt_tells_where_an_answer_starts(prompt, parser, continued, start):
    assert REASONING_PARSERS[parser].start_after(prompt, continued) == start


WORDS = ["<tool_call>", "</tool_call>", "<|python_tag|>", "<think>", "</think>", F, '{"name": "g", "parameters": {']
texts = st.lists(st.sampled_from([*WORDS, *'<{}[]"\\; \nx']), max_size=12).map("".join)


@st.composite
def splits(draw):
    text = draw(texts)
    edges = sorted(draw(st.sets(st.integers(0, len(text)))) | {0, len(text)})
    return [text[start:stop] for start, stop in pairwise(edges)]


@many
@given(style=st.sampled_from(sorted(CALL_PARSERS)), fragments=splits())
def test_tool_calls_do_not_depend_on_chunking_and_other_text_is_kept(style, fragments):
    text = "".join(fragments)
    content, calls = calls_in(style, fragments)
    assert (content, calls) == calls_in(style, [text]) == calls_in(style, list(text))
    assert calls or content == text


@many
@given(start=st.sampled_from(["inside", "undecided", "past"]), fragments=splits())
def test_reasoning_does_not_depend_on_chunking(start, fragments):
    assert reasoning_in(start, fragments) == reasoning_in(start, ["".join(fragments)])
