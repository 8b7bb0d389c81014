"""Streams that are known to be unfinished when a fault strikes, and the check that none of them was harmed."""

from tests.support import reference
from tests.support.prompts import prompt

# In float32, two tokens this close may swap places with the order of a sum.
ROUNDING = 1e-3


def assert_greedy(model, prompt_ids, tokens, tolerance=ROUNDING, banned=()):
    """Each token is transformers' choice after the ones before it, so a lost, repeated or changed one shows."""
    logits = reference.logits(model, [*prompt_ids, *tokens[:-1]])[len(prompt_ids) - 1 :]
    logits[:, list(banned)] = float("-inf")
    shortfalls = logits.max(1).values - logits[range(len(tokens)), tokens]
    assert shortfalls.max() <= tolerance, f"token {int(shortfalls.argmax())} is {shortfalls.max()} below the best"


class Load:
    """The tiny model would finish before a test could act, so a server with --enable-chaos is slowed meanwhile."""

    def __init__(self, server, model, streams=8, tokens=300, **fields):
        self._server, self._model, self._tokens = server, model, tokens
        self.prompts = [prompt(10 + 9 * index, seed=index) for index in range(streams)]
        self.slow_down()
        self.streams = [server.stream(ids, tokens, **fields) for ids in self.prompts]
        self.wait_for_progress()

    def slow_down(self):
        self._server.chaos("slow", rank=0, factor=30, seconds=600)

    def wait_for_progress(self):
        for stream, seen in [(stream, len(stream.tokens)) for stream in self.streams]:
            stream.wait_for_tokens(seen + 2)
        assert all(stream.running for stream in self.streams)

    def finish(self):
        answers = [stream.finish() for stream in self.streams]
        assert [(stream.error, len(stream.tokens)) for stream in self.streams] == [(None, self._tokens)] * len(answers)
        return answers

    def assert_unharmed(self):
        for ids, tokens in zip(self.prompts, self.finish(), strict=True):
            assert_greedy(self._model, ids, tokens)
