"""Random faults under constant load. Every answer must match transformers, and the server must end as it began."""

import os
import random
import signal
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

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
    "bad_device": 0.1, "device_lost": 0.1,
}  # fmt: skip
MOST_GROWTH_BYTES = 64 * 2**20


def soak(model, faults, seed):
    """Returns what happened, as counts."""
    # A small cache fills early, so its pages do not look like a leak, and it forces preemptions.
    sizes = "--max-model-len", 512, "--kv-cache-memory-bytes", 2**19
    with Server(model, "-tp", RANKS, "--dtype", "float32", "--enable-chaos", *sizes) as server:
        before, rng, stop = _holdings(server), random.Random(seed), threading.Event()
        chosen = rng.choices(list(WEIGHTS), list(WEIGHTS.values()), k=faults)
        for fault in ("bad_device", "device_lost"):  # A device that keeps failing stays away for minutes.
            for place in [place for place, each in enumerate(chosen) if each == fault][3:]:
                chosen[place] = "kill"
        with ThreadPoolExecutor(CLIENTS) as pool:
            clients = [pool.submit(_client, server, random.Random(rng.random()), stop) for _ in range(CLIENTS)]
            try:
                for fault in chosen:
                    _strike(server, fault, rng)
                    if any(client.done() for client in clients):
                        break  # It has failed.
            finally:
                stop.set()
        answers = [answer for client in clients for answer in client.result()]
        for ids, tokens in answers:
            assert_greedy(model, ids, tokens, banned=[POISON])
        after = _holdings(server)
        assert after["memory"] - before["memory"] < MOST_GROWTH_BYTES, (before, after)
        assert after | {"memory": 0} == before | {"memory": 0}
        return {
            "faults": dict(Counter(chosen)),
            "incidents": server.last_incident_id(),
            "requests": len(answers),
            "tokens": sum(len(tokens) for _, tokens in answers),
            "before": before,
            "after": after,
        }


def _client(server, rng, stop):
    answers = []
    while not stop.is_set():
        ids, count = prompt(rng.randint(1, 200), rng.randrange(20)), rng.randint(1, 200)
        stream = server.stream(ids, count, logit_bias={POISON: -100})
        assert len(stream.finish()) == count, stream.error
        answers.append((ids, stream.tokens))
    return answers


def _strike(server, fault, rng):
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
            last = max((incident["id"] for incident in status["incidents"]), default=0)
            server.wait_for_status(lambda now: any(i["id"] > last and i["damaged_since"] for i in now["incidents"]))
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
