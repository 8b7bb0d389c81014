"""A stream that moves at any token keeps its schema, its stop strings and its budget for reasoning."""

import pytest

from rankguard.api.generation.resume import TokenDelta
from rankguard.api.relay import framed
from tests.api.scripted import events_of
from tests.gateway.conftest import REPLICA_KEY
from tests.gateway.support import Gateway
from tests.gateway.test_resuming import CHAT, USER, begin, frames_of, send, with_record

TWO_KEYS, TWICE = {"guided_json": {"type": "object", "minProperties": 2}}, '{"a": 1, "a": 1}'


@pytest.mark.parametrize(
    ("fields", "said", "in_the_end"),
    [
        (TWO_KEYS, TWICE, b"breaks `minProperties`"),
        ({"stop": "END"}, "<think>a END b EN</think>D c END d", b'"stop_reason":"END"'),
        # The scripted model gives up, with `length`, at the first token that is forbidden.
        ({"thinking_token_budget": 60}, "<think>" + "7" * 200, b'"finish_reason":"length"'),
    ],
)
def test_the_next_replica_ends_it_the_same(replicas, fields, said, in_the_end):
    for replica in replicas:
        replica.say(said)
    forwarded, frames = begin(replicas[0], **fields)
    assert in_the_end in b"".join(frame.text for frame in frames[-2:])
    for count in range(0, len(frames), 1 + len(frames) // 30):
        deltas = b"".join(frame.delta for frame in frames[:count])
        assert frames_of(send(replicas[1], with_record(forwarded, deltas=deltas)))[1:] == frames[count:]
    assert set(replicas[1].service.forbidden) == ({61} if "thinking_token_budget" in fields else set())


def test_an_ambiguous_grammar_goes_on_far_into_its_answer(replicas):
    """Following all the tokens so far takes longer than any one of them may."""
    replica, grammar = replicas[0], 'root ::= expr\nexpr ::= expr op expr | [0-9]\nop ::= "+"'
    replica.say("1")
    forwarded, _ = begin(replica, guided_grammar=grammar)
    replica.say("1+" * 491 + "1")
    script = replica.service.script
    assert len(script) == 984
    deltas = b"".join(framed(TokenDelta(0, [token])) for token in script[:980])
    rest = b"".join(frame.text for frame in frames_of(send(replica, with_record(forwarded, deltas=deltas)))[1:])
    assert rest.count(b'"content"') >= 3 and b'"finish_reason":"stop"' in rest and not replica.service.forbidden


def test_a_gateway_passes_the_error_on_after_a_move(replicas, wires):
    for replica in replicas:
        replica.say(TWICE.replace("1", "1" * 20))
    with Gateway(*wires, replica_api_key=REPLICA_KEY) as gateway:
        wires[0].lengths = wires[1].lengths = iter([1500])
        events = events_of(gateway.http.post(CHAT, json={"messages": USER, "stream": True} | TWO_KEYS))
        assert "breaks `minProperties`" in events[-1]["error"]["message"] and gateway.status()["streams_moved"] == 1
        whole = gateway.http.post(CHAT, json={"messages": USER} | TWO_KEYS)
        assert whole.status_code == 400 and "breaks `minProperties`" in whole.text


def test_a_choice_that_an_older_replica_stopped_in_its_reasoning_stays_stopped(replicas):
    replica = replicas[0]
    replica.say("<think>a END b</think>c")
    forwarded, _ = begin(replica, stop="END", n=2)
    deltas = framed(TokenDelta(0, replica.tokens("<think>a END"), 0, "stop"))
    rest = b"".join(frame.text for frame in frames_of(send(replica, with_record(forwarded, deltas=deltas)))[1:])
    assert b'"index":0' not in rest and b'"content":"c"' in rest and b'"error"' not in rest
