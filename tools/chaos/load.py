"""Clients that stream the same prompts over and over, and the check of what they got."""

import asyncio
import contextlib
import itertools
import uuid
from collections.abc import AsyncIterator, Iterator
from dataclasses import dataclass, field
from typing import Any

import msgspec

from rankguard.scheduler.pool import PROMPT_ENDING
from rankguard.tools.client import Answer, Choice, Client, Completion, ServerError, exact_request

SUBJECTS = ("lighthouse", "railway", "orchard", "observatory", "library", "harbour", "bakery", "canal")
ALTERNATIVES = 20
PREFIX_TOKENS = 256  # The whole blocks of a prompt that is cached to be damaged.
REUSE_ANSWER_TOKENS = 8  # With the prompt's ending, too few to fill another block.


class Tokens(msgspec.Struct):
    tokens: list[int]
    max_model_len: int


class Scores(msgspec.Struct):
    token_logprobs: list[float | None]
    top_logprobs: list[dict[str, float] | None]


class ScoredChoice(msgspec.Struct):
    logprobs: Scores


class Scored(msgspec.Struct):
    choices: list[ScoredChoice]


@dataclass
class Script:
    """What one client asks for, and what the undisturbed server answered."""

    prompt: list[int]
    length: int
    baseline: Choice
    answers: list[Answer] = field(default_factory=list)  # The answers under faults. The last may be under way.
    cache_salt: str | None = None  # Set if its prompt is to be reused from the prefix cache.


class Load:
    def __init__(self, client: Client, tolerance: float) -> None:
        self._client = client
        self._tolerance = tolerance
        self._verdicts: dict[tuple[int, ...], str | None] = {}
        self._may_send = asyncio.Event()
        self._may_send.set()
        self._cached: list[Script] = []
        self.scripts: list[Script] = []

    async def prepare(self, clients: int, output_len: int) -> None:
        """Records the baseline. Lengths differ, so that some stream is always in mid-answer."""
        self._model = await self._client.model_name()
        lengths = [output_len - index * output_len // (2 * clients) for index in range(clients)]
        self.scripts = await asyncio.gather(*itertools.starmap(self._script, enumerate(lengths)))

    @contextlib.asynccontextmanager
    async def running(self, patience: float) -> AsyncIterator[None]:
        """Keeps every client streaming. At the end, their last streams get `patience` seconds to finish."""
        ending = asyncio.Event()
        tasks = [asyncio.create_task(self._repeat(script, ending)) for script in self.scripts]
        try:
            yield
            ending.set()
            await asyncio.wait(tasks, timeout=patience)
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        """Lets the clients finish their streams, but begin no others."""
        self._may_send.clear()
        try:
            yield
        finally:
            self._may_send.set()

    def is_idle(self) -> bool:
        return all(answer.ended for script in self.scripts for answer in script.answers[-1:])

    async def cache_prompt(self) -> None:
        """Sends a new prompt. On an idle server, its last block is then the newest in the prefix cache."""
        self._model = await self._client.model_name()
        story = await self._tokenize(0)
        room = max(1, story.max_model_len - PROMPT_ENDING - REUSE_ANSWER_TOKENS)
        # A model with states or windows can resume only before a prompt's ending, so the blocks stop there.
        length = min(PREFIX_TOKENS, 2 ** (room.bit_length() - 1)) + PROMPT_ENDING
        prompt, salt = list(itertools.islice(itertools.cycle(story.tokens), length)), uuid.uuid4().hex
        baseline = await self._client.post(
            "/v1/completions", self._request(prompt, REUSE_ANSWER_TOKENS, salt), Completion
        )
        self._cached.append(Script(prompt, REUSE_ANSWER_TOKENS, baseline.choices[0], cache_salt=salt))

    async def reuse_prompt(self) -> None:
        """Sends the prompt of `cache_prompt` again. Its answer is judged with the clients' streams."""
        await self._ask(self._cached[-1])

    async def reuses_prefixes(self) -> bool:
        await self.cache_prompt()
        usage = (await self._ask(self._cached.pop())).usage
        return bool(usage and usage.prompt_tokens_details and usage.prompt_tokens_details.cached_tokens)

    def flowing_since(self, moment: float) -> bool:
        return all(any(a.times and a.times[-1] > moment for a in script.answers[-2:]) for script in self.scripts)

    def turned_over_since(self, moment: float) -> bool:
        """Whether every client has ended a request that it sent after `moment`."""
        return all(any(a.sent > moment and a.ended for a in script.answers[-2:]) for script in self.scripts)

    def pause(self, start: float, end: float) -> float | None:
        """The longest that any client waited for a token, of the waits that overlap this span."""
        answers = (a for _, a in self.streams() if a.sent < end and (a.ended or end) > start)
        waits = (pair for a in answers for pair in itertools.pairwise([a.sent, *a.times, a.ended or end]))
        return max((stop - begin for begin, stop in waits if stop > start and begin < end), default=None)

    def unused_token(self) -> int:
        used = {token for script in self.scripts for token in script.prompt + (script.baseline.token_ids or [])}
        return next(token for token in itertools.count(128) if token not in used)

    async def send_poison(self, token: int) -> Answer:
        return await self._client.stream(self._request([*self.scripts[0].prompt, token], 8))

    async def problem(self, script: Script, answer: Answer) -> str | None:
        """Why this is not what the undisturbed server could have answered. Call it with all faults lifted."""
        if problem := answer.problem(script.length):
            return problem
        if answer.token_ids == script.baseline.token_ids:
            return None if "".join(answer.texts) == script.baseline.text else "the text differs from the baseline's"
        if not self._tolerance or not answer.token_ids:
            return "the tokens differ from the baseline's"
        tokens = (*script.prompt, *answer.token_ids)
        if tokens not in self._verdicts:
            self._verdicts[tokens] = await self._rescore(list(tokens), script.length)
        return self._verdicts[tokens]

    def streams(self) -> list[tuple[Script, Answer]]:
        return [(script, answer) for script in self.scripts + self._cached for answer in script.answers]

    async def _rescore(self, tokens: list[int], length: int) -> str | None:
        """Rounding may turn a greedy answer onto another path. Each token of that path must still tie for best."""
        body = self._request(tokens, 0) | {"echo": True, "logprobs": ALTERNATIVES}
        try:
            scored = await self._client.post("/v1/completions", body, Scored)
        except ServerError as error:
            return f"the tokens differ from the baseline's, and could not be scored: {error}"
        scores = scored.choices[0].logprobs
        pairs = zip(scores.token_logprobs[-length:], scores.top_logprobs[-length:], strict=True)
        for index, (chosen, alternatives) in enumerate(pairs):
            if chosen is None or not alternatives or not is_tie(chosen, list(alternatives.values()), self._tolerance):
                return f"token {index} of an answer is not what the undisturbed model says there"
        return None

    async def _tokenize(self, index: int) -> Tokens:
        subject = SUBJECTS[index % len(SUBJECTS)]
        text = (
            f"Chapter {index + 1}. The old {subject} had stood at the edge of the town for as long as anyone could "
            f"remember. This is the story of how the {subject} came to be built, and it begins"
        )
        return await self._client.post("/tokenize", {"model": self._model, "prompt": text}, Tokens)

    async def _script(self, index: int, length: int) -> Script:
        prompt = (await self._tokenize(index)).tokens
        baseline = await self._client.post("/v1/completions", self._request(prompt, length), Completion)
        return Script(prompt, length, baseline.choices[0])

    async def _repeat(self, script: Script, ending: asyncio.Event) -> None:
        while not ending.is_set():
            await self._may_send.wait()
            if (await self._ask(script)).error is not None:
                await asyncio.sleep(0.5)  # A server that refuses at once is not to be hammered.

    async def _ask(self, script: Script) -> Answer:
        script.answers.append(answer := Answer())
        return await self._client.stream(self._request(script.prompt, script.length, script.cache_salt), answer)

    def _request(self, prompt: list[int], length: int, cache_salt: str | None = None) -> dict[str, Any]:
        # A salt of its own makes each request compute its prompt, so no check rests on what a fault left cached.
        return exact_request(self._model, prompt, length) | {"cache_salt": cache_salt or uuid.uuid4().hex}


def is_tie(chosen: float, alternatives: list[float], tolerance: float) -> bool:
    """Whether rounding could have made the chosen token the best.

    Rounding errors grow with the logits, so where the alternatives lie close together the margin narrows with them.
    """
    best = max(alternatives)
    return best - chosen <= min(tolerance, (best - min(alternatives)) / 2)
