"""Makes a load, sends it, and sums up what came back."""

import asyncio
import itertools
import random
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Annotated

import msgspec
import numpy as np

from rankguard.spec.errors import SetupError
from rankguard.tools.client import Answer, Client, exact_request

# Every vocabulary has these ids, and in byte-level ones they are printable characters.
PROMPT_IDS = range(33, 94)
LONGEST = 2**22


class Job(msgspec.Struct):
    """One request, and one line of a prompts file."""

    prompt: Annotated[str, msgspec.Meta(min_length=1)] | Annotated[list[int], msgspec.Meta(min_length=1)]
    max_tokens: Annotated[int, msgspec.Meta(ge=1, le=LONGEST)] | None = None


class Spread(msgspec.Struct):
    mean: float
    p50: float
    p90: float
    p99: float
    max: float


class Report(msgspec.Struct):
    """Counts and rates cover the requests that succeeded."""

    requests: int
    failed: int
    errors: dict[str, int]
    seconds: float
    prompt_tokens: int
    cached_tokens: int
    output_tokens: int
    requests_per_second: float
    prompt_tokens_per_second: float
    output_tokens_per_second: float
    time_to_first_token_seconds: Spread | None
    inter_token_seconds: Spread | None
    request_seconds: Spread | None


def random_jobs(count: int, input_len: int, seed: int | str) -> list[Job]:
    """Prompts of exactly `input_len` tokens. They differ as early as they can, so that no cache helps."""
    source = random.Random(seed)
    head_length = min(input_len, 8)
    base = len(PROMPT_IDS)
    if count > base**head_length:
        raise SetupError(f"there are not {count} distinct prompts of {input_len} tokens: raise --input-len")
    first = source.randrange(base**head_length)
    heads = ([PROMPT_IDS[(first + job) // base**place % base] for place in range(head_length)] for job in range(count))
    return [Job(head + source.choices(PROMPT_IDS, k=input_len - head_length)) for head in heads]


def read_jobs(path: Path) -> list[Job]:
    try:
        lines = path.read_text(encoding="utf-8-sig").split("\n")
    except (OSError, UnicodeDecodeError) as error:
        raise SetupError(f"cannot read {path}: {error}") from error
    jobs = []
    for number, line in enumerate(lines, 1):
        try:
            if line.strip():
                jobs.append(msgspec.json.decode(line, type=Job))
        except (msgspec.DecodeError, RecursionError) as error:
            raise SetupError(f"{path}, line {number}: {error}") from error
    if not jobs:
        raise SetupError(f"{path} holds no prompt")
    return jobs


async def measure(
    client: Client,
    model: str,
    jobs: list[Job],
    output_len: int,
    *,
    concurrency: int,
    rate: float | None = None,
    seed: int = 0,
    on_finish: Callable[[], None] = lambda: None,
) -> Report:
    """Sends each job once, at most `concurrency` at a time, and as a Poisson process if there is a `rate`."""
    answers: list[Answer] = []
    errors: Counter[str] = Counter()
    permits = asyncio.Semaphore(concurrency)

    async def send(job: Job) -> None:
        length = job.max_tokens or output_len
        answer = await client.stream(exact_request(model, job.prompt, length))
        permits.release()
        if problem := answer.problem(length) or _prompt_problem(job, answer):
            errors[problem] += 1
        else:
            answers.append(answer)
        on_finish()

    arrivals = random.Random(seed)
    started = due = time.perf_counter()
    async with asyncio.TaskGroup() as tasks:
        for job in jobs:
            await asyncio.sleep(due - time.perf_counter())
            await permits.acquire()
            tasks.create_task(send(job))
            due += arrivals.expovariate(rate) if rate else 0.0
    return summarize(answers, errors, time.perf_counter() - started)


def summarize(answers: list[Answer], errors: Counter[str], seconds: float) -> Report:
    usages = [answer.usage for answer in answers if answer.usage]
    prompt_tokens = sum(usage.prompt_tokens for usage in usages)
    output_tokens = sum(answer.token_count for answer in answers)
    return Report(
        requests=len(answers) + errors.total(),
        failed=errors.total(),
        errors=dict(errors.most_common()),
        seconds=seconds,
        prompt_tokens=prompt_tokens,
        cached_tokens=sum(u.prompt_tokens_details.cached_tokens or 0 for u in usages if u.prompt_tokens_details),
        output_tokens=output_tokens,
        requests_per_second=len(answers) / seconds,
        prompt_tokens_per_second=prompt_tokens / seconds,
        output_tokens_per_second=output_tokens / seconds,
        time_to_first_token_seconds=_spread([a.times[0] - a.sent for a in answers if a.times]),
        inter_token_seconds=_spread([end - start for a in answers for start, end in itertools.pairwise(a.times)]),
        request_seconds=_spread([a.ended - a.sent for a in answers if a.ended]),
    )


def _prompt_problem(job: Job, answer: Answer) -> str | None:
    if isinstance(job.prompt, list) and answer.usage and answer.usage.prompt_tokens != len(job.prompt):
        return f"usage counts {answer.usage.prompt_tokens} prompt tokens, but {len(job.prompt)} were sent"
    return None


def _spread(values: list[float]) -> Spread | None:
    if not values:
        return None
    return Spread(float(np.mean(values)), *np.percentile(values, [50, 90, 99, 100]).tolist())
