"""Granite 3.1 1B-A400M, a real mixture of experts, as users run it."""

import json

import openai
import pytest
from transformers import AutoTokenizer

from tests.support import reference
from tests.support.load import assert_greedy
from tests.support.server import REAL_MIXTURE, Server

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

MODEL = REAL_MIXTURE
FLAGS = ["-tp", 2, "--max-model-len", 2048, "--enable-chaos"]
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER = {"name": "get_weather", "description": "Get the current weather in a city.", "parameters": CITY}
TOOLS = [{"type": "function", "function": WEATHER}]


def test_float32_tokens_equal_transformers_through_a_kill():
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    chats = [[{"role": "user", "content": text}] for text in ("Why is the sky blue?", "Write a poem about rain.")]
    prompts = [tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False) for chat in chats]
    with Server(MODEL, *FLAGS, "--dtype", "float32", "--kv-cache-memory-bytes", "256MiB") as server:
        server.wait_for_standby()
        streams = [server.stream(ids, 40) for ids in prompts]
        streams[0].wait_for_tokens(3)
        server.chaos("kill", rank=1)
        answers = [stream.finish() for stream in streams]
        assert [(each["rank"], each["requests_resumed"]) for each in server.incidents_after(0)] == [(1, 2)]
    for ids, answer in zip(prompts, answers, strict=True):
        assert len(answer) == 40
        assert_greedy(MODEL, ids, answer, tolerance=0)
    reference.load.cache_clear()  # It holds 5 GB.


def test_a_tool_loop():
    messages = [{"role": "user", "content": "What is the weather in Paris right now?"}]
    request = {"model": MODEL, "messages": messages, "tools": TOOLS, "temperature": 0, "max_tokens": 100}
    with (
        Server(MODEL, *FLAGS, "--enable-auto-tool-choice", "--tool-call-parser", "granite") as server,
        openai.OpenAI(base_url=server.url + "/v1", api_key="none") as client,
    ):
        [asking] = client.chat.completions.create(**request, tool_choice="auto").choices
        assert asking.finish_reason == "tool_calls", asking
        [call] = asking.message.tool_calls
        assert (call.function.name, json.loads(call.function.arguments)) == ("get_weather", {"city": "Paris"})
        messages += [asking.message, {"role": "tool", "tool_call_id": call.id, "content": '{"celsius": 23}'}]
        with client.chat.completions.stream(**request, tool_choice="auto") as stream:
            [answering] = stream.get_final_completion().choices
        assert answering.finish_reason == "stop" and "23" in answering.message.content, answering
