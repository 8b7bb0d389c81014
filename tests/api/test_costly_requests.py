"""What a large request may cost the front, and that nothing is done for a client that left."""

import asyncio
import gc
import json
import socket
import threading
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from types import SimpleNamespace

import llguidance
import psutil
import pytest

from rankguard.api import limits
from rankguard.api.http import answers
from rankguard.api.http.bodies import Bodies
from rankguard.api.query import Constraint, Query
from rankguard.api.structured import grammar
from rankguard.api.structured.constraints import write_grammar
from rankguard.api.text.tokenizer import Vocabulary
from rankguard.api.work import Workers, wait_for_turn
from rankguard.scheduler.pool import prefix_key
from rankguard.scheduler.request import Request
from tests.api.scripted import ScriptedServer, allows, raw_request, until

LARGE = "a" * 2**19  # A body with this in it takes its turn in the thread for large jobs.


def post(server, path="/v1/completions", **fields):
    return server.http.post(path, json={"prompt": "a"} | fields)


@pytest.mark.parametrize("path", ["/v1/responses", "/v1/messages", "/v1/messages/count_tokens"])
def test_an_agents_8_mb_of_spaces_are_refused_before_any_tokenizing(scripted, monkeypatch, path):
    monkeypatch.delattr(Vocabulary, "encode")
    field = "input" if "responses" in path else "messages"
    response = scripted.http.post(path, json={field: [{"role": "user", "content": " " * 8_000_000}]})
    assert response.status_code == 400 and f"{field}: this model's maximum context length" in response.text


@pytest.mark.parametrize("path", ["/v1/completions", "/v1/chat/completions", "/tokenize"])
def test_8_mb_of_spaces_are_refused_before_any_tokenizing(scripted, monkeypatch, path):
    monkeypatch.delattr(Vocabulary, "encode")
    text = " " * 8_000_000
    field, value = ("messages", [{"role": "user", "content": text}]) if "chat" in path else ("prompt", text)
    error = scripted.http.post(path, json={field: value}).json()["error"]
    assert (error["code"], error["param"]) == (400, field) and "maximum context length" in error["message"]


@pytest.mark.parametrize(
    ("limit", "most", "fields", "field"),
    [
        ("MAX_BIAS_ENTRIES", 12, {"logit_bias": {"1": 1, "2": 1}, "prompt": ["a", "b"], "n": 3}, "logit_bias"),
        ("MAX_ECHOED_CHARACTERS", 12, {"echo": True, "prompt": ["a", "bcd"], "n": 3}, "echo"),
        ("MAX_ECHOED_LOGPROBS", 12, {"echo": True, "prompt": [5, 6], "n": 2, "logprobs": 2}, "echo"),
        ("MAX_KEYS", 4, {"x": {"a\\": '":":":":"', "b": "x::::"}}, "body"),
    ],
)
def test_a_request_is_served_at_a_limit_and_refused_past_it(scripted, monkeypatch, limit, most, fields, field):
    monkeypatch.setattr(limits, limit, most)
    assert post(scripted, **fields).status_code == 200
    monkeypatch.setattr(limits, limit, most - 1)
    assert post(scripted, **fields).json()["error"]["param"] == field


@pytest.mark.parametrize(
    ("template", "limit", "most", "said"),
    [
        (
            "{{ documents }}{{ documents | tojson(indent=4) | length }}",
            "MAX_RENDERED_CHARACTERS",
            10_000,
            "10000 characters",
        ),
        ("{% for _ in range(999) %}{{ documents }}{% endfor %}", "MAX_RENDERED_CHARACTERS", 10_000, "10000 characters"),
        ("{% for _ in range(99) %}a{% endfor %}", "RENDER_SECONDS", 0, "0 s"),
    ],
)
def test_a_template_that_outgrows_its_input_is_ended(plain_model, monkeypatch, template, limit, most, said):
    body = {"messages": [{"role": "user"}], "documents": [{"a": json.loads("[" * 100 + "]" * 100)}]}
    with ScriptedServer(plain_model, chat_template=template) as server:
        assert server.http.post("/tokenize", json=body).status_code == 200
        monkeypatch.setattr(limits, limit, most)
        assert said in server.http.post("/tokenize", json=body).json()["error"]["message"]


def test_large_requests_hold_up_no_small_one_and_stop_when_their_clients_leave(scripted, monkeypatch):
    encode, run, release, tokenized, jobs = Vocabulary.encode, Workers.run, threading.Event(), [], []

    def slow_encode(self, text, *rest, **options):
        if text == "slow":
            tokenized.append(text)
            release.wait(30)
            return [5]
        return encode(self, text, *rest, **options)

    async def watched_run(self, work, size):
        jobs.append(size)
        try:
            return await run(self, work, size)
        finally:
            jobs.remove(size)

    monkeypatch.setattr(Vocabulary, "encode", slow_encode)
    monkeypatch.setattr(Workers, "run", watched_run)
    with ExitStack() as stack:
        for _ in range(6):
            stack.enter_context(raw_request(scripted.port, "/v1/completions", {"prompt": ["slow"] * 9, "x": LARGE}))
        until(lambda: tokenized and len(jobs) == 6)
        assert post(scripted).json()["choices"][0]["text"] == "Hello there"
    until(lambda: not jobs)
    release.set()
    assert post(scripted, x=LARGE).status_code == 200
    assert len(tokenized) == 1 and len(scripted.service.submitted) == 2


def test_uploads_that_stop_half_way_hold_a_stated_total_and_smaller_bodies_get_in(plain_model, monkeypatch):
    monkeypatch.setattr(limits, "MAX_BODIES_BYTES", 4 * 2**20)
    held, make_room = [], Bodies._make_room
    monkeypatch.setattr(Bodies, "_make_room", lambda self: (make_room(self), held.append(self.held_bytes)))
    with ScriptedServer(plain_model, max_body_bytes=2**21) as server, ExitStack() as stack:
        server.say("ok")
        uploads = [stack.enter_context(socket.create_connection(("127.0.0.1", server.port), 20)) for _ in range(40)]
        for upload in uploads:
            upload.sendall(b"POST /v1/completions HTTP/1.1\r\ncontent-length: %d\r\n\r\n" % 2**21 + b" " * 2**20)
        until(lambda: len(server.server.slow) == 4 and held[-1] == 4 * 2**20)
        assert post(server, x=LARGE).status_code == 200
        assert max(held) <= 4 * 2**20
        statuses = []
        for upload in uploads:
            upload.sendall(b'{"prompt": "a"}'.ljust(2**20))
            statuses.append(upload.recv(12)[9:])
        assert sorted(statuses) == [b"200"] * 3 + [b"429"] * 37


@pytest.mark.parametrize("fields", [{}, {"max_tokens": -1}], ids=["running", "refused"])
def test_a_body_is_freed_once_it_is_tokenized(scripted, fields):
    scripted.service.script = []
    body = {"messages": [{"role": "user"}], "documents": [{"x": 8 * LARGE}], "stream": True} | fields
    with ExitStack() as stack:
        stack.callback(gc.enable)
        stack.callback(tracemalloc.stop)
        gc.disable()
        tracemalloc.start()
        assert stack.enter_context(raw_request(scripted.port, "/v1/chat/completions", body)).recv(4) == b"HTTP"
        assert tracemalloc.get_traced_memory()[1] > 8 * len(LARGE)
        until(lambda: tracemalloc.get_traced_memory()[0] < 2 * len(LARGE), 5)
    until(lambda: not scripted.service.running)


def test_a_long_gbnf_grammar_is_converted_outside_the_front(scripted, monkeypatch):
    monkeypatch.delattr(llguidance, "grammar_from")
    words = " | ".join(f'"word {index}"' for index in range(500))
    scripted.say("word 77")
    assert post(scripted, guided_grammar=f"root ::= {words}").json()["choices"][0]["text"] == "word 77"
    assert "Rule 'missing' not found" in post(scripted, guided_grammar=f"root ::= {words} missing").text


@pytest.mark.slow
def test_a_grammar_whose_conversion_would_take_an_hour_is_refused_and_holds_up_no_other(scripted):
    chain = "".join(f'r{index} ::= "a" r{index + 1}\n' for index in range(40_000))
    scripted.say("1")
    with ThreadPoolExecutor(1) as pool:
        body = {"prompt": "a", "guided_grammar": f'root ::= r0\n{chain}r40000 ::= "b"'}
        slow = pool.submit(scripted.http.post, "/v1/completions", json=body, timeout=300)
        until(lambda: any("precompile.py" in " ".join(child.cmdline()) for child in psutil.Process().children()))
        assert post(scripted, guided_regex="1").status_code == 200 and not slow.done()
        assert "too complex" in slow.result().text


@pytest.fixture
def matchers(monkeypatch):
    """Counts llguidance's matchers, and gives each mask a cost on a clock of its own."""
    real, real_executor = llguidance.LLMatcher, llguidance.LLExecutor

    class Matcher:
        alive = copies = batches = 0
        seconds = mask_seconds = 0.0

        def __init__(self, *arguments, inner=None, **options):
            self._inner = inner or real(*arguments, **options)
            Matcher.alive += 1

        def __del__(self):
            Matcher.alive -= 1

        def __getattr__(self, name):
            Matcher.seconds += Matcher.mask_seconds * (name == "compute_bitmask")
            return getattr(self._inner, name)

        def deep_copy(self):
            Matcher.copies += 1
            return Matcher(inner=self._inner.deep_copy())

    class Executor:
        def __init__(self, threads):
            self._inner = real_executor(threads)

        def consume_token_par(self, pairs):
            Matcher.batches += len(pairs) > 1
            return self._inner.consume_token_par([(matcher._inner, token) for matcher, token in pairs])

    monkeypatch.setattr(llguidance, "LLMatcher", Matcher)
    monkeypatch.setattr(llguidance, "LLExecutor", Executor)
    monkeypatch.setattr(grammar, "_thread", threading.local())
    clock = SimpleNamespace(thread_time=lambda: Matcher.seconds, monotonic=lambda: 0, sleep=time.sleep)
    monkeypatch.setattr(grammar, "time", clock)
    return Matcher


def test_only_running_choices_hold_a_matcher(scripted, matchers):
    service, script = scripted.service, [*scripted.tokens("1"), 2]
    service.script = []
    with ThreadPoolExecutor(1) as pool:
        answer = pool.submit(post, scripted, prompt=["a"] * 16, n=128, guided_regex="1")
        until(lambda: len(service.running) == 2048)
        assert matchers.alive == 1
        scripted.on_loop(setattr, service, "script", script)
        for request in service.running[:100]:
            scripted.on_loop(service._step, request)
        until(lambda: len(service.running) == 1948)
        assert (matchers.copies, matchers.alive) == (100, 1)
        scripted.on_loop(service.go_on, script)
        assert [choice["text"] for choice in answer.result().json()["choices"]] == ["1"] * 2048


@pytest.mark.parametrize(("seconds", "n", "fails"), [(0.01, 128, False), (5, 1, False), (5, 2, True), (0.1, 128, True)])
def test_a_slow_mask_fails_no_request_until_its_choices_have_used_their_total(scripted, matchers, seconds, n, fails):
    model, query = scripted.backend.model, Query(id="", source=[], constraint=Constraint("c", "regex", ".*"))
    choices = asyncio.run(model.grammars.compile(*write_grammar(query, "past", model.formats, {}), n))
    matchers.mask_seconds = seconds
    for token in scripted.tokens("1") * 10:
        for choice in choices:
            choice.accept(token)
        masks = {choice.allowed() for choice in choices}
    assert len(masks) == 1 and {bool(choice.failure) for choice in choices} == {fails}
    assert not fails or limits.MASK_SECONDS < matchers.seconds < 1.2 * limits.MASK_SECONDS


def test_a_token_that_may_be_slow_to_take_is_taken_without_the_gil(scripted, matchers):
    model, query = scripted.backend.model, Query(id="", source=[], constraint=Constraint("c", "regex", "1{5}2"))
    [choice] = asyncio.run(model.grammars.compile(*write_grammar(query, "past", model.formats, {}), 1))
    [one], [two] = scripted.tokens("1"), scripted.tokens("2")
    for seconds, tokens, batches in [(0, 1, 0), (1, 1, 0), (0, 1, 1), (0, 2, 2)]:
        matchers.mask_seconds = seconds
        for _ in range(tokens):
            choice.accept(one)
        assert choice.allowed() and matchers.batches == batches
    assert allows(choice.allowed(), two) and not allows(choice.allowed(), one)


def test_the_vocabulary_is_indexed_before_the_first_grammar_comes(plain_model, monkeypatch):
    with ScriptedServer(plain_model) as server:
        monkeypatch.delattr(grammar, "_TokenTable")
        server.say("ab")
        assert post(server, structured_outputs={"regex": "ab"}).json()["choices"][0]["text"] == "ab"


def test_a_long_prompt_is_hashed_once_for_all_its_choices(scripted, monkeypatch):
    monkeypatch.setattr("rankguard.api.generation.choice.HASHED_IN_A_TURN", 2)
    assert post(scripted, prompt=[[5] * 170, [6] * 170], n=3).status_code == 200
    requests = scripted.service.submitted
    for place, each in enumerate(requests):
        fresh = Request("", each.tokens, 1, each.sampling, cache_salt=each.cache_salt)
        assert each.block_keys == [prefix_key(fresh, index) for index in range(4)]
        assert each.block_keys[-1] is requests[place - place % 3].block_keys[-1]


def test_one_of_those_who_wait_for_a_turn_goes_on_in_each():
    async def turns_taken():
        async def piece():
            await wait_for_turn()
            return turn

        pieces, turn = asyncio.gather(*(piece() for _ in range(20))), 0
        while not pieces.done():
            await asyncio.sleep(0)
            turn += 1
        return pieces.result()

    assert len(set(asyncio.run(turns_taken()))) == 20


def test_the_choices_of_a_long_prompt_are_freed_in_pieces(scripted, monkeypatch):
    left, free = [], answers._free_in_pieces
    monkeypatch.setattr(answers, "FREED_AT_ONCE", 200)
    monkeypatch.setattr(answers, "_free_in_pieces", lambda choices: (free(choices), left.append(len(choices))))
    assert post(scripted, prompt=[5] * 100, n=6).status_code == 200
    until(lambda: left[-3:] == [4, 2, 0])
