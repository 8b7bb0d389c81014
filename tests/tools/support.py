"""Runs the command line, and stands up small loopback servers for it to talk to."""

import contextlib
import json
import os
import shutil
import socket
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
COMMAND = [sys.executable, "-W", "error", "-m", "rankguard.cli.main"]


def rankguard(*arguments, env=None):
    environment = {name: value for name, value in os.environ.items() if not name.endswith("_API_KEY")} | (env or {})
    command = [*COMMAND, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, env=environment, timeout=240, check=False)


def assert_refused(result, *words):
    assert result.returncode == 2, result
    assert len(result.stderr.splitlines()) == 1, result.stderr
    assert all(word in result.stderr for word in words), result.stderr


def program(name):
    return shutil.which(name) or pytest.skip(f"{name} is not installed")


@contextlib.contextmanager
def closed_port():
    """The URL of a port that is ours, and on which nothing listens."""
    with socket.socket() as holder:
        holder.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{holder.getsockname()[1]}"


@contextlib.contextmanager
def serving(respond):
    """`respond(path, body, headers)` gives a status, and JSON or an iterable of blocks of bytes."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            content = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            status, answer = respond(self.path, json.loads(content) if content else None, self.headers)
            with contextlib.suppress(ConnectionError):
                self.send_response(status)
                self.end_headers()
                for block in [json.dumps(answer).encode()] if isinstance(answer, dict) else answer:
                    self.wfile.write(block)

        def do_POST(self):
            self.do_GET()

        def log_message(self, *_):
            pass

    class Server(ThreadingHTTPServer):
        request_queue_size = 128

    with Server(("127.0.0.1", 0), Handler) as server:
        thread = threading.Thread(target=server.serve_forever, args=(0.01,))
        thread.start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
            thread.join()


def event(data):
    return b"data: " + (data if isinstance(data, bytes) else json.dumps(data).encode()) + b"\n\n"


def rank_status(rank, **changes):
    return {
        "rank": rank,
        "pid": 4211 + rank,
        "host": "node-a",
        "device": f"cuda:{rank}",
        "state": "working",
        "heartbeat_age_seconds": 0.05,
        "collectives": 600,
        "lag_seconds": 0.0,
        "weight_bytes": 2**30,
        "cache_bytes": 2**31,
        "slowdown": 1.0,
    } | changes


def incident(**changes):
    return {
        "id": 1,
        "time": 1_800_000_000.0,
        "epoch": 1,
        "cause": "exited",
        "rank": 1,
        "detail": "was killed by SIGKILL",
        "stack": "",
        "detect_seconds": 0.0,
        "recover_seconds": 0.04,
        "recovery": "standby",
        "requests_resumed": 8,
        "tokens_recomputed": 0,
    } | changes


def outage(**changes):
    return {
        "id": 1,
        "time": 1_800_000_000.0,
        "seconds": 0.04,
        "is_over": True,
        "pause_seconds": 0.0,
        "pause_began": None,
        "requests_failed": 0,
        "requests_refused": 0,
        "causes": ["exited"],
        "incidents": [1],
    } | changes


def status_body(**changes):
    return {
        "model": "",
        "version": "1.2.3",
        "state": "serving",
        "reason": None,
        "epoch": 2,
        "ranks": [rank_status(0), rank_status(1)],
        "standby": "ready",
        "standby_pids": [],
        "incidents": [],
        "events": [],
        "outages": [],
        "fallbacks": [],
        "tensor_parallel_size": 2,
        "full_tensor_parallel_size": 2,
        "set_aside": [],
        "time": 1_800_000_001.0,
        "requests_running": 8,
        "requests_waiting": 0,
        "kv_cache_usage": 0.25,
        "requests_failed": 0,
        "requests_refused": 0,
        "started": 1_799_999_000.0,
        "generation_tokens": 0,
        "token_history": [],
    } | changes


def degraded_status(text):
    """A status with `text` in every place where the server may say anything."""
    return status_body(
        reason=text,
        ranks=[rank_status(0, host=text, device=text), rank_status(1)],
        full_tensor_parallel_size=3,
        set_aside=[{"host": text, "device": "cuda:2", "full_rank": 2, "reason": text, "since": 1_800_000_000.0}],
        incidents=[incident(cause="device_lost", rank=2, detail=text, stack=text, recovery="resize")],
    )


def lost_host_status():
    """Four cards on two hosts, of which one is lost."""
    now, reason = status_body()["time"], "its host does not answer: " + "the keeper was silent for 2 s; " * 4
    lost = {"host": "node-b.inference.svc.cluster.local", "reason": reason, "since": now - 25}
    cost = {"pause_seconds": 7.0, "requests_failed": 3, "failed_request_ids": ["req-1", "req-2"]}
    stack = f'  File "{"/a/long/path" * 12}.py", line 7 in all_reduce'
    grown = {"id": 1, "time": now - 5, "kind": "resized", "ranks_before": 1, "ranks_after": 2}
    grown["detail"] = "the group grew from 1 rank to 2, and is serving on 2 of 4 ranks"
    down = outage(time=now - 25, seconds=4.0, pause_began=now - 26, pause_seconds=7.0, causes=["host_lost", "resized"])
    growing = outage(id=2, time=now - 9, seconds=4.0, pause_began=now - 9, pause_seconds=8.0, causes=["resized"])
    return status_body(
        model="org/big-model",
        outages=[down | {"requests_failed": 3, "requests_refused": 12}, growing | {"incidents": []}],
        full_tensor_parallel_size=4,
        set_aside=[lost | {"device": f"cuda:{card}", "full_rank": 2 + card} for card in range(2)],
        fallbacks=[{"part": "attention", "replaced_by": "twin", "reason": "it gave a wrong result"}],
        incidents=[incident(cause="host_lost", rank=2, time=now - 25, stack=stack, recovery="resize", **cost)],
        events=[grown | {"pause_seconds": 8.0, "requests_failed": 0, "failed_request_ids": []}],
        requests_failed=3,
        requests_refused=12,
    )


def quiet_faults_status():
    """A hot card that slows its rank, a card that computed wrongly, a damaged block and a cut between hosts."""
    now = status_body()["time"]
    sound = {"name": "NVIDIA H100", "uuid": "GPU-0", "temperature_celsius": 61, "sm_clock_mhz": 1980, "age_seconds": 1}
    sound |= {"throttle_reasons": [], "ecc_corrected": 0, "ecc_uncorrected": None, "xids": []}
    sound |= {"xid_count": 0, "stale": False}
    hot = sound | {"temperature_celsius": 92, "sm_clock_mhz": 840, "throttle_reasons": ["thermal"]}
    broken = sound | {"ecc_corrected": 5, "ecc_uncorrected": 1, "xids": [{"time": now - 31, "code": 48}]}
    broken |= {"xid_count": 1, "stale": True, "age_seconds": 19}
    aside = {"host": "node-a", "device": "cuda:2", "full_rank": 2, "reason": "it computes wrongly", "since": now - 20}
    damaged = {"cause": "corrupt", "damaged_since": now - 40}
    return status_body(
        ranks=[rank_status(0, slowdown=0.4, gpu=sound), rank_status(1, slowdown=2.4, gpu=hot)],
        full_tensor_parallel_size=3,
        set_aside=[aside | {"gpu": broken}],
        incidents=[
            incident(id=1, time=now - 28, cause="stalled", rank=None, cuts=[["node-a", "node-b"]], recovery="resize"),
            incident(id=2, time=now - 20, rank=2, damage="arithmetic", recovery="resize", gpu=broken, **damaged),
            incident(id=3, time=now - 12, damage="cache", **damaged),
            incident(id=4, time=now - 4, cause="slow", recovery="none", recover_seconds=None),
        ],
    )


def gateway_status(text="it has gone silent"):
    """One of two replicas is down. `text` is in every place where a replica or a client may say anything."""
    now, urls = status_body()["time"], [f"http://10.24.3.{host}:8000" for host in (117, 118)]
    replica = {"streams": 1, "fingerprint": "0123456789abcdef", "version": "1.2.3", "reason": None}
    loss = {"id": 2, "time": now - 9, "until": now - 4, "status": 503, "was_accepted": False, "requests": 22}
    move = {"id": 1, "time": now - 20, "source": urls[0], "target": urls[1], "requests": 4, "pause_seconds": 1.62}
    return {
        "state": "serving",
        "version": "1.2.4",
        "replicas": [
            replica | {"url": urls[0], "state": "down", "reason": text, "models": [text]},
            replica | {"url": urls[1], "state": "serving", "models": ["org/big-model"]},
        ],
        "requests_waiting": 1,
        "streams_moved": 4,
        "requests_failed": 22,
        "held_bytes": 0,
        "started": now - 1000,
        "time": now,
        "obstacles": {f"replica 2: {text}": 1},
        "moves": [move | {"cause": text}],
        "losses": [loss | {"reason": text, "request_ids": [text]}],
    }
