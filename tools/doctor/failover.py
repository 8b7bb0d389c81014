"""The last check of `rankguard doctor`: it serves a tiny made-up model, and kills a rank under a stream."""

import asyncio
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
from itertools import pairwise
from pathlib import Path
from statistics import median

from tokenizers import Tokenizer, models, pre_tokenizers

from rankguard.spec.processes import end_with_parent
from rankguard.spec.settings.schema import API_KEY_VARIABLES
from rankguard.supervisor.telemetry.status import Incident, Status
from rankguard.tools.client import Answer, Client, ServerError, exact_request
from rankguard.tools.doctor.messages import Finding, Group

DEADLINE_SECONDS = 400
VOCAB, POSITIONS = 256, 4096
STREAM_SECONDS = 2
_POLL_SECONDS = 0.005


def write_dummy_model(folder: Path, ranks: int = 1, **sizes: int) -> None:
    """A Llama config and a tokenizer, for `--load-format dummy`. It is tiny, unless `sizes` say otherwise."""
    config = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "num_hidden_layers": 2,
        "hidden_size": 128,
        "num_attention_heads": 2 * ranks,
        "num_key_value_heads": ranks,
        "head_dim": 64,
        "intermediate_size": 128 * ranks,
        "vocab_size": VOCAB,
        "max_position_embeddings": POSITIONS,
        "rms_norm_eps": 1e-6,
    }
    (folder / "config.json").write_text(json.dumps(config | sizes))
    tokenizer = Tokenizer(models.WordLevel({f"w{token}": token for token in range(VOCAB)}, unk_token="w0"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save(str(folder / "tokenizer.json"))


def check_failover(group: Group, *, enforce_eager: bool) -> list[Finding]:
    with tempfile.TemporaryDirectory(prefix="rankguard-doctor-") as name:
        folder, log = Path(name), Path(name, "log")
        write_dummy_model(folder, len(group.device_ids))
        command = [sys.executable, "-P", "-m", "rankguard.cli.main", "serve", name, *_flags(group, enforce_eager)]
        environment = {key: value for key, value in os.environ.items() if key not in API_KEY_VARIABLES}
        with log.open("wb") as output:
            server = subprocess.Popen(
                command, stdout=output, stderr=output, env=environment, preexec_fn=end_with_parent
            )
        try:
            return asyncio.run(asyncio.wait_for(_kill_under_a_stream(server, log), DEADLINE_SECONDS))
        except (ServerError, TimeoutError) as error:
            reason = str(error) or f"it was not over after {DEADLINE_SECONDS} s"
            last_line = log.read_text(errors="replace").strip().rpartition("\n")[2]
            return [Finding("failover", "the server", False, f"{reason}; its last line: {last_line}")]
        finally:
            _stop(server)


def _flags(group: Group, enforce_eager: bool) -> list[str]:
    # In float32 a replay gives the same tokens too. The long timeouts suit a card that several ranks take turns on.
    flags = f"--port 0 --load-format dummy --dtype float32 --device {group.device} -tp {len(group.device_ids)}"
    flags += " --max-num-seqs 4 --kv-cache-memory-bytes 64MiB --no-enable-prefix-caching --drain-timeout 1"
    flags += " --stall-timeout 30 --heartbeat-timeout 30" + " --enforce-eager" * enforce_eager
    if group.device == "cuda":
        flags += f" --device-ids {','.join(map(str, group.device_ids))}"
        flags += " --kernel-tuning-seconds 0 --max-num-batched-tokens 32"
    return flags.split()


async def _kill_under_a_stream(server: subprocess.Popen[bytes], log: Path) -> list[Finding]:
    while not (serving := re.search(r"serving on (http://\S+)", log.read_text(errors="replace"))):
        if server.poll() is not None:
            raise ServerError(f"it ended with status {server.returncode}")
        await asyncio.sleep(0.05)
    async with Client(serving[1]) as client:
        while (status := await client.get("/status", Status)).standby == "warming":
            await asyncio.sleep(0.05)
        # Sampling at a low temperature depends on the logits, and unlike greedy it does not settle on one token.
        request = exact_request(await client.model_name(), [1, 2, 3], 4) | {"temperature": 0.2, "seed": 1}
        pace = await _whole(client, request)
        per_token = max(median(_gaps(pace)), 1e-6)  # The stream must outlast the kill, on a device of any speed.
        request["max_tokens"] = min(max(int(STREAM_SECONDS / per_token), 8), POSITIONS // 2)
        calm, answer, victim = await _whole(client, request), Answer(), status.ranks[-1]
        streaming = asyncio.create_task(client.stream(request, answer))
        while not answer.times and not streaming.done():
            await asyncio.sleep(_POLL_SECONDS)
        os.kill(victim.pid, signal.SIGKILL)
        await streaming
        fallbacks = [Finding("proof", fallback.part, False, fallback.reason) for fallback in status.fallbacks]
        return fallbacks + judge(victim.rank, calm, answer, (await client.get("/status", Status)).incidents)


async def _whole(client: Client, request: dict[str, object]) -> Answer:
    answer = await client.stream(request)
    if answer.error or len(answer.times) < 2:
        raise ServerError(f"a request failed with no fault: {answer.error}")
    return answer


def judge(rank: int, calm: Answer, answer: Answer, incidents: list[Incident]) -> list[Finding]:
    subject, count = f"rank {rank} killed", calm.token_count
    seen = [(incident.cause, incident.rank, incident.requests_resumed) for incident in incidents]
    problem = answer.problem(count)
    if not problem and answer.token_ids != calm.token_ids:
        problem = "the tokens differ from those with no fault"
    if not problem and seen != [("exited", rank, 1)]:
        problem = f"the incidents (cause, rank, requests resumed) were {seen}"
    if problem:
        return [Finding("failover", subject, False, problem)]
    incident, pause = incidents[0], max(_gaps(answer))
    recomputed = incident.tokens_recomputed
    return [
        Finding(
            "failover", subject, True, f"{count:,} tokens unchanged, by {incident.recovery}; longest gap {pause:.2f} s"
        ),
        Finding("lasting memory", subject, not recomputed, f"{recomputed:,} tokens were recomputed"),
    ]


def _gaps(answer: Answer) -> list[float]:
    return [later - earlier for earlier, later in pairwise(answer.times)]


def _stop(server: subprocess.Popen[bytes]) -> None:
    server.terminate()
    try:
        server.wait(20)
    except subprocess.TimeoutExpired:
        server.kill()
        server.wait()
