"""Random faults under constant load. Every answer must match transformers, and the server must end as it began."""

import os
import random
import signal
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress

import psutil

from tests.support.load import assert_greedy
from tests.support.prompts import prompt
from tests.support.server import Server, wait_until

CLIENTS = 6
RANKS = 3
POISON = 505
WEIGHTS = {
    "kill": 8, "segfault": 2, "kill_two_groups": 2, "kill_standby": 2, "kill_zygote": 1, "freeze": 2, "hang": 2,
    "skip_collective": 2, "error": 2, "nan": 2, "oom": 1, "slow": 1, "poison": 0.5, "bit_flip": 0.3,
    "cache_flip": 0.5, "bad_device": 0.1, "device_lost": 0.1, "slow_device": 0.1, "wrong_arithmetic": 0.1,
}  # fmt: skip
DEVICE_FAULTS = "bad_device", "device_lost", "slow_device", "wrong_arithmetic"
MOST_GROWTH_BYTES = 64 * 2**20


class Traffic:
    """What the clients share with the faults."""

    def __init__(self):
        self.stop = threading.Event()
        self.answers = []  # The prompt and tokens of each, and when it was sent and ended.
        self.wrong_spans = []  # From each injection of wrong arithmetic until it was found.
        self._may_send = threading.Event()
        self._may_send.set()
        self._busy = [threading.Lock() for _ in range(CLIENTS)]

    def run_client(self, server, index, rng):
        while not self.stop.is_set():
            self._may_send.wait()
            with self._busy[index]:
                self.ask(server, prompt(rng.randint(1, 200), rng.randrange(20)), rng.randint(1, 200))

    def ask(self, server, ids, count, **fields):
        sent, stream = time.monotonic(), server.stream(ids, count, logit_bias={POISON: -100}, **fields)
        assert len(stream.finish()) == count, stream.error
        self.answers.append((ids, stream.tokens, sent, time.monotonic()))

    @contextmanager
    def held(self):
        """Waits for the clients' streams to end, and lets no others begin."""
        self._may_send.clear()
        with ExitStack() as stack:
            stack.callback(self._may_send.set)
            for lock in self._busy:
                stack.enter_context(lock)
            yield

    def judged_answers(self):
        """Nothing is promised of tokens that were sampled while a device computed wrongly."""
        return [
            (ids, tokens)
            for ids, tokens, sent, ended in self.answers
            if not any(sent < found and ended > began for began, found in self.wrong_spans)
        ]


def soak(model, faults, seed, including=()):
    """Returns what happened, as counts. The faults of `including` strike too, however rare they are."""
    # A small cache fills early, so its pages do not look like a leak, and it forces preemptions.
    sizes = "--max-model-len", 512, "--kv-cache-memory-bytes", 2**19
    with Server(model, "-tp", RANKS, "--dtype", "float32", "--enable-chaos", *sizes) as server:
        before, rng, traffic = _holdings(server), random.Random(seed), Traffic()
        chosen = rng.choices(list(WEIGHTS), list(WEIGHTS.values()), k=faults)
        for fault in including:
            chosen.insert(rng.randrange(len(chosen)), fault)
        for fault in DEVICE_FAULTS:  # A device that keeps failing stays away for minutes.
            for place in [place for place, each in enumerate(chosen) if each == fault][3:]:
                chosen[place] = "kill"
        with ThreadPoolExecutor(CLIENTS) as pool:
            clients = [pool.submit(traffic.run_client, server, i, random.Random(rng.random())) for i in range(CLIENTS)]
            try:
                for fault in chosen:
                    _strike(server, fault, rng, traffic)
                    if any(client.done() for client in clients):
                        break  # It has failed.
            finally:
                traffic.stop.set()
        for client in clients:
            client.result()
        answers = traffic.judged_answers()
        for ids, tokens in answers:
            assert_greedy(model, ids, tokens, banned=[POISON])
        after = _holdings(server)
        assert after["memory"] - before["memory"] < MOST_GROWTH_BYTES, (before, after)
        assert after | {"memory": 0} == before | {"memory": 0}
        return {
            "faults": dict(Counter(chosen)),
            "incidents": server.last_incident_id(),
            "requests": len(answers),
            "requests_beside_wrong_arithmetic": len(traffic.answers) - len(answers),
            "tokens": sum(len(tokens) for _, tokens in answers),
            "before": before,
            "after": after,
        }


def _strike(server, fault, rng, traffic):
    """Waits only for a token since the last fault, so many strike while the standby is still warming."""
    tokens = server.status()["generation_tokens"]
    status = server.wait_for_status(lambda status: status["ranks"] and status["generation_tokens"] > tokens)
    victim = rng.choice(status["ranks"])
    match fault:
        case "kill" | "freeze" | "segfault":
            _signal(
                victim["pid"], {"kill": signal.SIGKILL, "freeze": signal.SIGSTOP, "segfault": signal.SIGSEGV}[fault]
            )
        case "kill_standby" | "kill_two_groups":
            pids = server.wait_for_status(lambda status: status["standby_pids"])["standby_pids"]
            _signal(pids[0], signal.SIGKILL)
            if fault == "kill_standby":
                return
            _signal(victim["pid"], signal.SIGKILL)
        case "kill_zygote":
            for process in server.family():
                with suppress(psutil.NoSuchProcess):
                    if process.name() == "rg-zygote":
                        process.kill()
            return
        case "slow":
            _inject(server, fault, factor=3, seconds=0.2)
            return
        case "oom":
            _inject(server, fault, above_tokens=40)
            assert len(server.stream(prompt(150), 1, cache_salt=str(rng.random())).finish()) == 1
            server.chaos("clear")
            return
        case "bit_flip":
            _inject(server, fault, rank=victim["rank"])
            server.wait_for_status(lambda now: _found(now, status, damage="weights"))
            return
        case "cache_flip":
            wait_until(lambda: _flip_and_reuse(server, rng, traffic))
            return
        case "slow_device" | "wrong_arithmetic":
            if len(status["ranks"]) > 1:
                began, is_slow = time.monotonic(), fault == "slow_device"
                _inject(server, fault, rank=victim["rank"], factor=8)
                expected = {"cause": "slow"} if is_slow else {"damage": "arithmetic"}
                server.wait_for_status(lambda now: any(i["recovery"] for i in _found(now, status, **expected)))
                if not is_slow:
                    traffic.wrong_spans.append((began, time.monotonic()))
                server.chaos("clear")
            return
        case "bad_device" | "device_lost":
            if len(status["ranks"]) > 1:
                _inject(server, fault, rank=victim["rank"])
                server.wait_for_status(lambda now: now["ranks"] and _devices(now) - _devices(status))
                server.chaos("clear")
            return
        case "poison":
            _inject(server, fault, token_id=POISON)
            poisoned = server.stream([POISON], 5)
            poisoned.finish()
            server.chaos("clear")
            assert poisoned.error
            return
        case _:
            _inject(server, fault, rank=victim["rank"])
    server.wait_for_status(lambda now: now["epoch"] != status["epoch"])


def _flip_and_reuse(server, rng, traffic):
    """Whether the flip was found. An earlier fault may drop the cache, or the clients evict the block, before that."""
    ids, salt = prompt(49, rng.randrange(20)), str(rng.random())
    with traffic.held():  # Under load the newest block is a running stream's own, which nobody reuses.
        traffic.ask(server, ids, 8, cache_salt=salt)
        before = server.wait_for_status(lambda status: status["ranks"])
        rank = rng.choice(before["ranks"])["rank"]
        server.client.post("/chaos", json={"fault": "cache_flip", "rank": rank})
    traffic.ask(server, ids, 8, cache_salt=salt)
    return _found(server.status(), before, damage="cache", rank=rank)


def _found(status, before, **fields):
    """The incidents since `before` that have these fields."""
    last = max((incident["id"] for incident in before["incidents"]), default=0)
    return [incident for incident in status["incidents"] if incident["id"] > last and incident | fields == incident]


def _devices(status):
    """Those that are set aside, each with the time of that."""
    return {(device["device"], device["since"]) for device in status["set_aside"]}


def _inject(server, fault, **fields):
    """It is refused while the group is changing."""
    wait_until(lambda: server.client.post("/chaos", json={"fault": fault} | fields).is_success)


def _signal(pid, number):
    with suppress(ProcessLookupError):
        os.kill(pid, number)


def _holdings(server):
    status = wait_until(lambda: (len((s := server.status())["ranks"]), s["standby"]) == (RANKS, "ready") and s, 700)
    family = wait_until(lambda: len(family := server.family()) == 2 + 2 * RANKS and family)
    front = family[0]
    return {
        "processes": len(family),
        "descriptors": front.num_fds() - len(front.net_connections("tcp")),
        "blocks": status["kv_cache_usage"],
        "requests": status["requests_running"] + status["requests_waiting"],
        "memory": front.memory_info().rss,
    }
