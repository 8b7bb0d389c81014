from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rankguard.api.text.parsers.reasoning import ReasoningParser, start_after
from rankguard.api.text.parsers.tool_calls import ToolCallParser

many = settings(max_examples=500)
F = '{"name": "f", "arguments": {"a": [1, {"b": "}</tool_call>\\""}]}}'
F_CALL = ("f", '{"a": [1, {"b": "}</tool_call>\\""}]}')


def calls_in(style, pieces):
    parser, content, calls = ToolCallParser(style, {"f", "g"}), "", []
    for place, text in enumerate([*pieces, ""]):
        parsed = parser.feed(text, place == len(pieces))
        content += parsed.content
        for piece in parsed.calls:
            if piece.name is not None:
                assert piece.id and piece.index == len(calls)
                calls.append((piece.name, ""))
            calls[piece.index] = (calls[piece.index][0], calls[piece.index][1] + piece.arguments)
    return content, calls


def reasoning_in(start, pieces):
    parser = ReasoningParser(start)
    parts = [parser.feed(text, place == len(pieces)) for place, text in enumerate([*pieces, ""])]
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
        ("assistant:<think>", None, "", "past"),
    ],
)
def test_the_prompt_tells_where_an_answer_starts(prompt, parser, continued, start):
    assert start_after(prompt, parser, continued) == start


WORDS = ["<tool_call>", "</tool_call>", "<|python_tag|>", "<think>", "</think>", F, '{"name": "g", "parameters": {']
texts = st.lists(st.sampled_from([*WORDS, *'<{}[]"\\; \nx']), max_size=12).map("".join)


@st.composite
def splits(draw):
    text = draw(texts)
    edges = sorted(draw(st.sets(st.integers(0, len(text)))) | {0, len(text)})
    return [text[start:stop] for start, stop in pairwise(edges)]


@many
@given(style=st.sampled_from(["hermes", "llama3_json"]), pieces=splits())
def test_tool_calls_do_not_depend_on_chunking_and_other_text_is_kept(style, pieces):
    text = "".join(pieces)
    content, calls = calls_in(style, pieces)
    assert (content, calls) == calls_in(style, [text]) == calls_in(style, list(text))
    assert calls or content == text


@many
@given(start=st.sampled_from(["inside", "undecided", "past"]), pieces=splits())
def test_reasoning_does_not_depend_on_chunking(start, pieces):
    assert reasoning_in(start, pieces) == reasoning_in(start, ["".join(pieces)])
