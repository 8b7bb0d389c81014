"""The agents' SDKs, told nothing but the URL, against real ranks of which one is killed inside a call's arguments."""

import asyncio
import json
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import anthropic
import openai
import pytest

from rankguard.spec.cache_kinds import BLOCK_TOKENS
from tests.gateway.support import Gateway
from tests.support.server import Server, wait_until
from tests.support.talking import ANSWER, CITY, IN_ARGUMENTS, PARSERS, write_talking_checkpoint

pytestmark = pytest.mark.slow

SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}


async def openai_sdk(task, weather):
    """Each loop returns the answer, and for each turn its tokens: all that came in, those cached, and those written."""

    items, turns = [{"role": "user", "content": task}], []
    tools = [{"type": "function", "name": "weather", "parameters": SCHEMA}]
    async with openai.AsyncOpenAI() as client:
        for _ in range(2):
            async with client.responses.stream(model="tiny", input=items, tools=tools) as stream:
                response = await stream.get_final_response()
            turns.append(_counts(response.usage))
            items += response.output
            for call in (item for item in response.output if item.type == "function_call"):
                output = weather(**json.loads(call.arguments))
                items.append({"type": "function_call_output", "call_id": call.call_id, "output": output})
    return response.output_text, turns


async def anthropic_sdk(task, weather):

    messages, turns = [{"role": "user", "content": task}], []
    tools = [{"name": "weather", "input_schema": SCHEMA}]
    async with anthropic.AsyncAnthropic() as client:
        for _ in range(2):
            async with client.messages.stream(model="tiny", max_tokens=8000, messages=messages, tools=tools) as stream:
                message = await stream.get_final_message()
            cached = message.usage.cache_read_input_tokens
            turns.append((message.usage.input_tokens + cached, cached, message.usage.output_tokens))
            calls = [block for block in message.content if block.type == "tool_use"]
            results = [{"type": "tool_result", "tool_use_id": c.id, "content": weather(**c.input)} for c in calls]
            messages += {"role": "assistant", "content": message.content}, {"role": "user", "content": results}
    return message.content[0].text, turns


async def agents_sdk(task, weather):
    import agents  # Here, or the quick suite would wait for it too.

    agent = agents.Agent("forecaster", model="tiny", instructions="Be brief.", tools=[agents.function_tool(weather)])
    async with openai.AsyncOpenAI() as client:  # The SDK's own would never be closed.
        agents.set_default_openai_client(client, use_for_tracing=False)
        result = agents.Runner.run_streamed(agent, task)
        async for _ in result.stream_events():
            pass
    return result.final_output, [_counts(response.usage) for response in result.raw_responses]


async def pydantic_ai_unstreamed(task, weather):
    import pydantic_ai

    async with pydantic_ai.Agent("openai:tiny", instructions="Be kind.", tools=[weather]) as agent:
        result = await agent.run(task)
    return result.output, _pydantic_counts(result)


async def pydantic_ai_as_anthropic(task, weather):
    import pydantic_ai

    agent = pydantic_ai.Agent("anthropic:tiny", instructions="Be calm.", tools=[weather])
    async with agent, agent.run_stream(task) as result:
        return await result.get_output(), _pydantic_counts(result)


def _counts(usage):
    return usage.input_tokens, usage.input_tokens_details.cached_tokens, usage.output_tokens


def _pydantic_counts(result):
    usages = [message.usage for message in result.all_messages() if message.kind == "response"]
    return [(usage.input_tokens, usage.cache_read_tokens, usage.output_tokens) for usage in usages]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    flags = "-tp 2 --served-model-name tiny --api-key sesame --enable-chaos --stall-timeout 60 --heartbeat-timeout 60"
    with Server(write_talking_checkpoint(tmp_path_factory.mktemp("talking")), *flags.split(), *PARSERS) as server:
        yield server


@pytest.fixture(scope="module")
def gateway(server):
    with Gateway(server, api_key=("sesame",), replica_api_key="sesame") as gateway:
        yield gateway


def kill_inside_the_arguments(server, before, running):
    """The rank is slow, and is stopped before its tokens are counted, so where it dies is no matter of luck."""

    def written():
        return server.metric("vllm:generation_tokens_total") - before

    pid = server.status()["ranks"][1]["pid"]
    wait_until(lambda: server.status()["requests_running"] or running.done())  # Far cheaper than reading the metrics.
    wait_until(lambda: written() in IN_ARGUMENTS or running.done())
    assert not running.done(), running.result()
    os.kill(pid, signal.SIGSTOP)
    try:
        assert written() in IN_ARGUMENTS[:-2]
        server.chaos("clear")
    finally:
        os.kill(pid, signal.SIGKILL)


@pytest.mark.parametrize(
    ("loop", "door"),
    [
        *((loop, "server") for loop in (openai_sdk, anthropic_sdk, agents_sdk, pydantic_ai_unstreamed)),
        *((loop, "gateway") for loop in (agents_sdk, pydantic_ai_as_anthropic)),
    ],
)
def test_a_tool_loop_outlives_a_rank_and_its_second_turn_is_cached(server, request, monkeypatch, loop, door):
    url, asked = request.getfixturevalue(door).url, []

    def weather(city: str) -> str:
        """Tells the weather."""
        asked.append(city)
        return "sunny"

    for maker, base_url in [("ANTHROPIC", url), ("OPENAI", f"{url}/v1")]:
        monkeypatch.setenv(f"{maker}_BASE_URL", base_url)
        monkeypatch.setenv(f"{maker}_API_KEY", "sesame")
    monkeypatch.setenv("OPENAI_AGENTS_DISABLE_TRACING", "1")
    server.wait_for_standby()
    task = f"What is the weather, {loop.__name__} at the {door}?"  # No earlier test has left it in the cache.
    last, before = server.last_incident_id(), server.metric("vllm:generation_tokens_total")
    requests = server.metric("vllm:request_success_total")
    server.chaos("slow", rank=1, factor=40, seconds=600)
    with ThreadPoolExecutor() as threads:
        running = threads.submit(asyncio.run, loop(task, weather))
        kill_inside_the_arguments(server, before, running)
        answer, [(first_prompt, _, first_answer), (_, cached, _)] = running.result()
    assert (asked, answer) == ([CITY], ANSWER)
    incidents = [(each["cause"], each["rank"], each["requests_resumed"]) for each in server.incidents_after(last)]
    assert incidents == [("exited", 1, 1)]
    assert server.metric("vllm:request_success_total") - requests == 2
    assert 0 <= first_prompt + first_answer - cached <= BLOCK_TOKENS
