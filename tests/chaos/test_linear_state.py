"""The state of linear attention, which every step replaces, through kills, preemption and the prefix cache."""

import os
import random
import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import count

import pytest

from tests.support.checkpoints import write_checkpoint
from tests.support.load import Load, assert_greedy
from tests.support.prompts import prompt
from tests.support.server import Server, completion_body

pytestmark = pytest.mark.slow

FLAGS = "-tp", 2, "--dtype", "float32", "--enable-chaos", "--max-num-batched-tokens", 96
ASKED = [(prompt(900, 0), 3), (prompt(333, 1), 20), (prompt(7, 2), 150)]
IN_PLACE = """
from rankguard.cli.main import main
from rankguard.scheduler.states import StatePool
from tests.scheduler.simulation import plan_in_place

StatePool.plan = plan_in_place
main()
"""


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("linear"), "qwen3_5_text")


@pytest.fixture(scope="module")
def server(model):
    with Server(model, *FLAGS) as server:
        yield server


def answer(server, ids, length, salt):
    """The log-probabilities too, since a damaged state need not change a token."""
    body = completion_body(ids, length, logprobs=0, cache_salt=salt)
    (choice,) = server.client.post("/v1/completions", json=body).raise_for_status().json()["choices"]
    return choice["token_ids"], choice["logprobs"]["token_logprobs"]


def answers_through_kills(server, kills):
    """The undisturbed answers, and for each kill its incident. It stops at the first answer that differs."""
    undisturbed, incidents, rng = [answer(server, *asked, "") for asked in ASKED], [], random.Random(0)
    ended = False

    def keep_asking(index):
        for salt in count():
            assert answer(server, *ASKED[index], str(salt)) == undisturbed[index], "an answer changed"
            if ended:
                return

    with ThreadPoolExecutor(len(ASKED)) as pool:
        clients = [pool.submit(keep_asking, index) for index in range(len(ASKED))]
        try:
            while len(incidents) < kills and not any(client.done() for client in clients):
                victim, last = rng.choice(server.wait_for_standby()["ranks"]), server.last_incident_id()
                time.sleep(rng.uniform(0, 0.02))  # The moment of the kill, and no wait for anything.
                os.kill(victim["pid"], signal.SIGKILL)
                incidents += server.incidents_after(last)
        finally:
            ended = True
    for client in clients:
        client.result()
    return undisturbed, incidents


@pytest.mark.timeout(900)
def test_200_kills_change_no_answer_and_recompute_nothing(server, model):
    undisturbed, incidents = answers_through_kills(server, 200)
    assert [(each["cause"], each["tokens_recomputed"]) for each in incidents] == [("exited", 0)] * 200
    assert sum(each["requests_resumed"] for each in incidents) > 400
    for (ids, _), (tokens, _) in zip(ASKED, undisturbed, strict=True):
        assert_greedy(model, ids, tokens)


def test_they_would_if_the_state_were_written_in_place(tmp_path):
    """Where no two heads share a key, the kernel works in place too, for as long as nothing is killed."""
    model = write_checkpoint(tmp_path, "qwen3_5_text", linear_num_value_heads=3)
    with Server(model, *FLAGS, "--no-enable-prefix-caching", command=[sys.executable, "-c", IN_PLACE]) as server:
        answers_through_kills(server, 0)
        with pytest.raises(AssertionError, match="an answer changed"):
            answers_through_kills(server, 200)


def test_the_next_turn_of_a_long_conversation_starts_from_a_snapshot(server, model):
    first = prompt(3950, 3)
    conversation = first + server.complete(first, 50)
    for old in (conversation, first[:-5]):  # A template may drop the answer, and the tokens that opened it.
        ids = old + prompt(30, 4)
        reply = server.client.post("/v1/completions", json=completion_body(ids, 8)).json()
        assert len(old) - reply["usage"]["prompt_tokens_details"]["cached_tokens"] < 48
        assert reply["choices"][0]["token_ids"] == server.complete(ids, 8, cache_salt="uncached")


def test_choices_do_not_share_a_state(server):
    def choices(**fields):
        body = completion_body(prompt(500, 5), 40, n=4, temperature=1, seed=7, **fields)
        return [each["token_ids"] for each in server.client.post("/v1/completions", json=body).json()["choices"]]

    fresh, from_a_snapshot = choices(), choices()
    assert fresh == from_a_snapshot and len(set(map(tuple, fresh))) == 4
    assert fresh[0] == server.complete(prompt(500, 5), 40, temperature=1, seed=7, cache_salt="alone")


def test_preemption_and_a_replay_rebuild_the_states(model):
    sizes = "--max-model-len", 1000, "--kv-cache-memory-bytes", 640_000
    with Server(model, *FLAGS, *sizes) as server:
        assert "--max-num-seqs is lowered" in server.log()
        server.wait_for_standby()
        load = Load(server, model, streams=2, tokens=900)
        os.kill(server.status()["ranks"][1]["pid"], signal.SIGSEGV)
        assert server.incidents_after(0)[0]["tokens_recomputed"] > 0
        load.assert_unharmed()
        assert server.metric("vllm:num_preemptions_total") > 0
