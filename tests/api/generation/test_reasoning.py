"""Stop strings, which leave the reasoning alone, and the budget that closes it."""

import asyncio

import pytest

from rankguard.api.events import Reasoning, Text
from rankguard.api.generation.choice import open_choices
from rankguard.api.generation.params import make_choice_params
from rankguard.api.query import Constraint, Conversation, Query, TemplateOptions, Turn
from tests.api.named_events import message_of
from tests.api.scripted import ScriptedServer, allows, events_of
from tests.api.structured.test_validation import beside_a_stream

USER = [{"role": "user", "content": "hi"}]


def chat(server, **fields):
    """The reasoning, the content and the stop string, which must be the same streamed and not."""
    body = {"messages": USER} | fields
    [whole] = server.http.post("/v1/chat/completions", json=body).raise_for_status().json()["choices"]
    events = events_of(server.http.post("/v1/chat/completions", json=body | {"stream": True}))
    chunks = [event["choices"][0] for event in events]
    texts = [whole["message"].get(key) or "" for key in ("reasoning", "content")]
    assert texts == ["".join(each["delta"].get(key) or "" for each in chunks) for key in ("reasoning", "content")]
    assert (whole["finish_reason"], whole.get("stop_reason")) == ("stop", chunks[-1].get("stop_reason"))
    return *texts, whole.get("stop_reason")


@pytest.mark.parametrize(
    ("stop", "said", "expected"),
    [
        ("END", "<think>a END b</think>c END d", ("a END b", "c ", "END")),
        ("END", "<think>a END</think>c", ("a END", "c", None)),
        ("END", "c END d", ("", "c ", "END")),
        ("\n\n", "<think>a\n\nb</think>\n\nc\n\nd", ("a\n\nb", "\n\nc", "\n\n")),
        ("<", "<think>a < b</think>c < d", ("a < b", "c ", "<")),
        ("<", "<b>", ("", "", "<")),
        (">c", "<think>a</think>c>cd", ("a", "c", ">c")),
        ("</think>", "<think>a</think>c", ("a", "", "</think>")),
    ],
)
def test_a_stop_string_ends_only_the_answer(for_agents, stop, said, expected):
    with beside_a_stream(for_agents):
        for_agents.say(said)
        assert chat(for_agents, stop=stop) == expected


def test_a_stop_sequence_in_the_thinking_ends_no_message(for_agents):
    for_agents.say("<think>a END b</think>c END d")
    body = {"messages": USER, "max_tokens": 99, "stop_sequences": ["END"]}
    message = message_of(for_agents.http.post("/v1/messages", json=body))
    assert [block.get("thinking", block.get("text")) for block in message["content"]] == ["a END b", "c "]
    assert (message["stop_reason"], message["stop_sequence"]) == ("stop_sequence", "END")


@pytest.fixture(scope="module", params=["plain_model", "marked_model"])
def servers(request):
    folder = request.getfixturevalue(request.param)
    return {parser: ScriptedServer(folder, reasoning_parser=parser) for parser in ("qwen3", "deepseek_r1")}


def open_choice(server, budget, **fields):
    query = Query(id="", source=Conversation([Turn("user", "hi")], TemplateOptions()), **fields)
    query.thinking_token_budget, model = budget, server.backend.model
    return asyncio.run(open_choices(make_choice_params(query, model, 4096), model))[0]


def write(choice, server, wishes):
    """Returns the reasoning and the content. Where a wish is forbidden, it writes the first token that is allowed."""
    for token in wishes:
        while choice.request.constrained and not allows(mask := choice.allowed_tokens(), token):
            choice.restore_token(
                next(each for each in range(server.backend.model.vocabulary.size) if allows(mask, each))
            )
        choice.restore_token(token)
    events = choice.read(choice.tokens_generated, False)
    return tuple("".join(each.text for each in events if isinstance(each, kind)) for kind in (Reasoning, Text))


@pytest.mark.parametrize("constraint", [None, Constraint("c", "regex", "7+")], ids=["free", "constrained"])
@pytest.mark.parametrize(("parser", "opening"), [("qwen3", "<think>"), ("deepseek_r1", "")])
@pytest.mark.parametrize("budget", [0, 1, 70])
def test_the_reasoning_is_closed_at_its_budget(servers, parser, opening, budget, constraint):
    server = servers[parser]
    wishes = server.tokens(opening) + server.tokens("7") * (budget + 3)
    assert write(open_choice(server, budget, constraint=constraint), server, wishes) == ("7" * budget, "777")


def test_a_budget_that_is_not_reached_changes_nothing_and_costs_no_masks(servers):
    server = servers["qwen3"]
    for said, expected in [("<think>a</think>" + "7" * 600, ("a", "7" * 600)), ("7" * 600, ("", "7" * 600))]:
        choice = open_choice(server, 500)
        choice.allowed_tokens = None
        assert write(choice, server, server.tokens(said)) == expected


def test_a_character_is_finished_before_the_reasoning_is_closed(servers):
    server = servers["deepseek_r1"]
    assert len(wishes := server.tokens("𠜎")) > 1
    assert write(open_choice(server, 1), server, wishes + server.tokens("7")) == ("𠜎", "7")


def test_no_draft_passes_the_budget(servers):
    server = servers["deepseek_r1"]
    choice = open_choice(server, 4)
    assert len(choice.allowed_after(server.tokens("7") * 8)) == 3


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        ("/v1/chat/completions", {"messages": USER, "thinking_token_budget": 2}),
        ("/v1/completions", {"prompt": "a", "thinking_token_budget": 2}),
        ("/v1/responses", {"input": "hi", "thinking_token_budget": 2}),
        ("/v1/messages", {"messages": USER, "max_tokens": 99, "thinking": {"type": "enabled", "budget_tokens": 2}}),
    ],
)
def test_every_route_takes_a_budget(for_agents, path, fields):
    with beside_a_stream(for_agents):
        for_agents.say("")
        for_agents.service.script[:0] = (opening := for_agents.tokens("<think>")) + for_agents.tokens("7") * 3
        for_agents.http.post(path, json=fields).raise_for_status()
        assert for_agents.service.forbidden == [len(opening) + 2]


def test_without_a_reasoning_parser_only_vllms_field_is_refused(scripted):
    error = scripted.http.post("/v1/completions", json={"prompt": "a", "thinking_token_budget": 2}).json()["error"]
    assert error["param"] == "thinking_token_budget" and "--reasoning-parser" in error["message"]
    body = {"messages": USER, "max_tokens": 99, "thinking": {"type": "enabled", "budget_tokens": 2}}
    assert message_of(scripted.http.post("/v1/messages", json=body))["content"][0]["text"] == "Hello there"
