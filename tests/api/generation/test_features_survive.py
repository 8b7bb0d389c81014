"""Structured output, tool calls and several choices from the real model, with a rank killed in the middle."""

import json
from typing import Annotated, Literal

import openai
import pydantic
import pytest

from tests.support.server import Server

Name = Annotated[str, pydantic.Field(pattern="^[A-Za-z ]{3,12}$")]
ASK = [{"role": "user", "content": "Describe a city in JSON."}]


class City(pydantic.BaseModel):
    name: Name
    size: Literal["small", "large"]
    streets: Annotated[list[Name], pydantic.Field(min_length=3, max_length=3)]
    founded: Annotated[int, pydantic.Field(ge=1000, le=2000)]


@pytest.fixture(scope="module")
def server(real_model):
    with Server(real_model, "-tp", 2, "--dtype", "float32", "--max-model-len", 512, "--enable-chaos") as server:
        yield server


@pytest.fixture(scope="module")
def sdk(server):
    with openai.OpenAI(base_url=server.url + "/v1", api_key="none", max_retries=0) as client:
        yield client


def through_a_kill(server, sdk, rank, **request):
    server.wait_for_standby()
    last = server.last_incident_id()
    with sdk.chat.completions.stream(**request) as stream:
        for _ in range(8):
            next(event for event in stream if event.type == "chunk")
        server.chaos("kill", rank=rank)
        answer = stream.get_final_completion()
    incidents = [(each["cause"], each["rank"], each["requests_resumed"]) for each in server.incidents_after(last)]
    assert incidents == [("exited", rank, request["n"])], server.log()
    return answer


def test_every_choice_of_a_json_schema_answer_is_what_it_would_have_been(server, sdk, real_model):
    request = {"model": real_model, "messages": ASK, "response_format": City, "n": 3, "seed": 1, "temperature": 0.8}
    calm = sdk.chat.completions.parse(**request)
    shaken = through_a_kill(server, sdk, 0, **request, stream_options={"include_usage": True})
    assert [choice.message.content for choice in shaken.choices] == [choice.message.content for choice in calm.choices]
    assert all(isinstance(choice.message.parsed, City) for choice in shaken.choices)
    assert len({choice.message.content for choice in shaken.choices}) == 3
    assert shaken.usage.completion_tokens == calm.usage.completion_tokens


@pytest.mark.parametrize("choice", ["required", {"type": "function", "function": {"name": "City"}}], ids=str)
def test_a_tool_call_is_whole(server, sdk, real_model, choice):
    tools = {"tools": [openai.pydantic_function_tool(City)], "tool_choice": choice, "parallel_tool_calls": False}
    answer = through_a_kill(server, sdk, 1, model=real_model, messages=ASK, n=2, seed=2, **tools)
    assert len(answer.choices) == 2
    for each in answer.choices:
        [call] = each.message.tool_calls
        assert (each.finish_reason, call.function.name) == ("tool_calls" if choice == "required" else "stop", "City")
        assert City(**json.loads(call.function.arguments)) == call.function.parsed_arguments


def test_regex_choice_and_a_continued_message(sdk, real_model):
    def content(messages=ASK, **fields):
        answer = sdk.chat.completions.create(model=real_model, messages=messages, temperature=0, extra_body=fields)
        return answer.choices[0].message.content

    assert content(structured_outputs={"choice": ["Lima", "Oslo"]}) in ("Lima", "Oslo")
    assert len(digits := content(structured_outputs={"regex": r"\d{4}"})) == 4 and digits.isdigit()
    question = {"role": "user", "content": "What is the capital of France?"}
    begun = [question, {"role": "assistant", "content": "The capital of France is"}]
    assert content(begun, continue_final_message=True, stop=".", max_tokens=8) == " Paris"
