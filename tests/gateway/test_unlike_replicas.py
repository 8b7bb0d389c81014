"""Replicas that differ in their settings, context, parsers or model."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import msgspec
import pytest

from rankguard.api.generation.resume import TokenDelta
from rankguard.api.relay import Refusal, checksum_of, framed
from rankguard.api.text.parsers.formats import CALL_PARSERS
from rankguard.scheduler.request import RequestError
from tests.api.scripted import ScriptedServer, until
from tests.gateway.conftest import PARSERS, REPLICA_KEY
from tests.gateway.support import Wire
from tests.gateway.test_forwarding import SCRIPT, TEXT, finish_on, half_way, open_gateway
from tests.gateway.test_resuming import CALLS, CHAT, KINDS, TOOLS, USER, begin, frames_of, send, with_record
from tests.support.server import Stream, completion_body


@pytest.fixture(scope="module")
def _unlike(marked_model, tmp_path_factory):
    """The same weights, with other end tokens, other parsers, lower limits, and no automatic choice of tools."""
    folder = shutil.copytree(marked_model, tmp_path_factory.mktemp("unlike") / "model")
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [SCRIPT[7]]}))
    limits = {"max_logprobs": 0, "override_generation_config": {"max_new_tokens": 3}, "max_body_bytes": 2000}
    with ScriptedServer(folder, api_key=REPLICA_KEY, tool_call_parser="mistral", **limits) as server:
        server.http.headers["authorization"] = f"Bearer {REPLICA_KEY}"
        yield server


@pytest.fixture
def unlike(_unlike, replicas):
    _unlike.say("Hello there, all")
    assert _unlike.backend.model.end_token_ids != replicas[0].backend.model.end_token_ids
    return _unlike


def refusal(response):
    assert response.status_code == 503
    return msgspec.msgpack.decode(response.content, type=Refusal)


@pytest.mark.parametrize("kind", ["tool calls", "scored chat", "grammar"])
def test_a_stream_keeps_the_settings_parsers_and_end_tokens_that_it_began_with(replicas, unlike, kind):
    _, fields, text = KINDS[kind]
    replicas[0].say(text)
    unlike.service.script = replicas[0].service.script
    forwarded, frames = begin(replicas[0], **fields | {"n": 1})
    for count in range(0, len(frames), 3):
        deltas, checksums = (b"".join(each.delta for each in frames[:count]), checksums_of(frames[:count]))
        assert frames_of(send(unlike, with_record(forwarded, deltas=deltas, checksums=checksums)))[1:] == frames[count:]
    assert unlike.service.submitted[0].sampling == replicas[0].service.submitted[0].sampling


def checksums_of(chunks):
    return b"".join(checksum_of(chunk.text) for chunk in chunks)


def test_a_stream_moves_to_a_replica_that_has_gained_parsers(replicas, unlike):
    unlike.service.script, replicas[0].service.script = SCRIPT[:1], SCRIPT
    with open_gateway(unlike, replicas[0]) as gateway:
        assert len({replica["fingerprint"] for replica in gateway.status()["replicas"]}) == 2
        stream = Stream(gateway.http, completion_body([5], 3))
        stream.wait_for_tokens(1)
        unlike.service.state = "draining"
        assert (stream.finish(), stream.error) == (SCRIPT[:3], None)


def test_a_replica_that_refuses_a_moved_stream_is_passed_over(replicas, wires, unlike):
    replicas[0].service.script, replicas[1].service.script = SCRIPT[:5], SCRIPT
    with Wire(unlike.port) as small, open_gateway(wires[0], small, wires[1]) as gateway:
        stream = Stream(gateway.http, completion_body([5], len(SCRIPT), user="x" * 2000))
        stream.wait_for_tokens(5)
        wires[0].reset()
        assert (stream.finish(), stream.error, len(small.posts)) == (SCRIPT, None, 1)


def test_a_replica_that_would_write_a_stream_differently_refuses_it(replicas, monkeypatch):
    replicas[0].say(CALLS)
    forwarded, frames = begin(replicas[0], tools=TOOLS)
    deltas, checksums = b"".join(each.delta for each in frames[:9]), checksums_of(frames[:9])
    replicas[0].service.submitted.clear()
    other = refusal(send(replicas[0], with_record(forwarded, deltas=deltas, checksums=checksums[:-4] + bytes([1] * 4))))
    assert other.lasting and "differently" in other.message
    assert "older release" in refusal(send(replicas[0], with_record(forwarded, deltas=framed(99) + deltas))).message
    # The first release's deltas, from the first release's gateway.
    unmarked = with_record(forwarded, deltas=framed(TokenDelta(0, replicas[0].service.script[:1])))
    monkeypatch.setattr(CALL_PARSERS[PARSERS["tool_call_parser"]], "REVISION", "2")
    assert "holds back" in refusal(send(replicas[0], unmarked)).message and not replicas[0].service.submitted
    assert send(replicas[0], with_record(forwarded, deltas=deltas)).status_code == 200


@pytest.mark.parametrize("has_room", [True, False])
def test_a_stream_with_no_limit_of_its_own_is_not_cut_by_a_shorter_context(
    replicas, wires, unlike, monkeypatch, has_room
):
    first, second = replicas
    first.say("Hello there, all of you")
    script = first.service.script
    first.service.script, second.service.script, unlike.service.script = script[:2], script, script
    prompt = first.http.post("/tokenize", json={"messages": USER}).json()["count"]
    monkeypatch.setattr(unlike.service, "max_model_len", prompt + 5)
    with (
        open_gateway(wires[0], unlike, *([second] if has_room else [])) as gateway,
        gateway.http.stream("POST", CHAT, json={"messages": USER, "stream": True}) as response,
    ):
        lines = response.iter_lines()
        next(lines)
        monkeypatch.setattr(first.service, "files_checksum", 2)
        wires[0].reset()
        *_, last, _ = filter(None, lines)
    assert '"finish_reason":"stop"' in last if has_room else f"context of {prompt + 5} tokens has no room" in last
    assert [request.generated for request in unlike.service.submitted] == ([] if has_room else [5])


def test_a_new_request_goes_to_the_replica_that_has_its_room(replicas, wires, monkeypatch):
    monkeypatch.setattr(replicas[0].service, "max_model_len", 10)
    with open_gateway(*wires) as gateway:
        assert gateway.http.get("/v1/models/tiny").json()["max_model_len"] == 10
        answers = [gateway.http.post(TEXT, json=completion_body([5] * length, 2)) for length in (20, 5000)]
    assert [answer.status_code for answer in answers] == [200, 400] and "4096" in answers[1].text
    assert [len(wire.posts) for wire in wires] == [2, 2]


def test_a_stream_that_no_replica_can_finish_fails_at_once(replicas, wires):
    with open_gateway(*wires) as gateway:
        stream = half_way(gateway, replicas)
        replicas[0].service.files_checksum = replicas[1].service.files_checksum = 2
        wires[0].reset()
        assert stream.finish() == SCRIPT[:5] and stream.error["message"].count("it has other weights") == 2
        assert "other weights" in gateway.status()["losses"][0]["reason"]


def test_a_replica_that_was_full_is_tried_again(replicas, wires):
    first, second = replicas
    first.service.refusal, second.service.script = RequestError(429, "full", retry=True), SCRIPT[:5]
    with open_gateway(*wires) as gateway:
        stream = Stream(gateway.http, completion_body([5], len(SCRIPT)))
        stream.wait_for_tokens(5)
        first.service.refusal, first.service.script, second.service.state = None, SCRIPT, "starting"
        wires[1].reset()
        assert (stream.finish(), stream.error, len(wires[0].posts)) == (SCRIPT, None, 2)


def test_an_unstreamed_answer_goes_on_from_its_record(replicas, wires, monkeypatch):
    monkeypatch.setattr("rankguard.api.http.forwarded.PROGRESS_SECONDS", 0.005)
    service, script, begun_at = replicas[0].service, [100 + place % 50 for place in range(3010)], []

    def submit(requests, original=service.submit):
        begun_at.append([request.generated for request in requests])
        service.script = script[: 2999 + len(begun_at)] if len(begun_at) < 5 else script
        original(requests)

    monkeypatch.setattr(service, "submit", submit)
    with open_gateway(wires[0]) as gateway, ThreadPoolExecutor() as pool:
        answer = pool.submit(gateway.http.post, TEXT, json=completion_body([5], len(script), n=2))
        for deaths in range(4):
            until(lambda: len(begun_at) > deaths and service.submitted[-1].generated == 3000 + deaths)  # noqa: B023
            until(lambda: furthest(gateway) == 2 * (3000 + deaths))  # noqa: B023
            wires[0].reset()
        assert [choice["token_ids"] for choice in answer.result().json()["choices"]] == [script] * 2
    assert begun_at[0] == [0, 0] and min(map(min, begun_at[1:])) > 2900


def furthest(gateway):
    return max(request._furthest for request in list(gateway.traffic.requests))


def test_an_unstreamed_answer_starts_again_on_other_weights(replicas):
    first, second = replicas
    first.service.script, second.service.script, second.service.files_checksum = [7] * 5, SCRIPT, 2
    with open_gateway(*replicas) as gateway, ThreadPoolExecutor() as pool:
        answer = pool.submit(gateway.http.post, TEXT, json=completion_body([5], len(SCRIPT)))
        until(lambda: first.service.running and furthest(gateway) == 5)
        first.service.state = "draining"
        assert answer.result().json()["choices"][0]["token_ids"] == SCRIPT


def test_requests_go_by_their_models_name_and_one_list_has_all(replicas, plain_model):
    def ask(body, path=TEXT):
        return gateway.http.post(path, content=b"\xef\xbb\xbf" + json.dumps({"prompt": "a"} | body).encode())

    with (
        ScriptedServer(plain_model, api_key=REPLICA_KEY, served_model_name=("org/big", "big")) as other,
        open_gateway(*replicas, other) as gateway,
    ):
        other.say("Big")
        for _ in range(3):
            said = [ask({"model": name}).json()["choices"][0]["text"] for name in ("big", "org/big", "tiny")]
            assert said == ["Big", "Big", "Hello there, all"]
            assert [card["id"] for card in gateway.http.get("/v1/models").json()["data"]] == ["tiny", "org/big", "big"]
            assert ask({"model": "big"}, "/tokenize").status_code == 200
        assert gateway.http.get("/v1/models/org/big").json()["root"] == str(plain_model)
        assert gateway.http.get("/tokenizer_info?model=big").status_code == 200
        refused = [ask({"model": "x"}), gateway.http.get("/v1/models/x"), ask({}), ask({"model": 3})]
        assert [each.status_code for each in refused] == [404, 404, 400, 400]
        assert all("tiny, org/big, big" in each.text for each in refused[:3])
        other.service.state, other.service.script = "starting", SCRIPT[:5]
        until(lambda: gateway.states()[2] == "down")
        stream = Stream(gateway.http, completion_body([5], len(SCRIPT), model="big"))
        until(lambda: gateway.status()["requests_waiting"] == 1)
        assert ask({"model": "tiny"}).status_code == 200
        other.service.state = "serving"
        finish_on(other)
        assert (stream.finish(), stream.error, gateway.status()["requests_failed"]) == (SCRIPT, None, 0)
