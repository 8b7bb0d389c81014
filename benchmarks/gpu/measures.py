"""The measurements on a running server. Each returns its line of the report."""

import os
import random
import signal
import statistics
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from benchmarks.gpu.card import Limits, Transformers
from benchmarks.gpu.client import BenchmarkError, Load
from benchmarks.gpu.models import FAULTS
from tests.support.server import wait_until

TARGET_SHARE, TARGET_FP8_GAIN = 0.75, 1.5
TARGET_PAUSES = {"kill": 0.5, "hang": 1.5}
_CAUSES = {"kill": "exited", "freeze": "unresponsive", "hang": "stalled"}


class Sizes(NamedTuple):
    """In tokens, but for the counts of prompts and streams."""

    short: int = 128
    long: int = 1000
    prompt: int = 2048
    prompt_count: int = 48
    fault_streams: int = 16
    fault_answer: int = 400
    long_prompt: int = 81_920
    long_prompt_answer: int = 150
    long_prompt_context: int = 90_000


TINY = Sizes(16, 32, 64, 4, 2, 1000, 256, 1000, 2048)


@dataclass
class Known:
    """What a figure is printed beside. Whatever was left out or has failed is missing."""

    limits: Limits | None = None
    transformers: dict[str, Transformers] = field(default_factory=dict)
    throughputs: dict[tuple[str, int], float] = field(default_factory=dict)  # By part and length.


class Measures:
    def __init__(self, name, part, server, options, known):
        self._name, self._model, self._baseline = name, part.model, part.baseline
        self._server, self._options, self._sizes, self._known = server, options, options.sizes, known

    def take(self, measure):
        # A standby that warms up takes its share of the card.
        wait_until(lambda: self._server.status()["standby"] != "warming", self._options.timeout)
        sizes, options = self._sizes, self._options
        return {
            "one": self._one_stream,
            "prompts": self._prompts,
            "many": partial(self._many_streams, sizes.short, options.rounds),
            "many-long": partial(self._many_streams, sizes.long, options.long_rounds),
            "long-prompt": self._long_prompt,
            **{fault: partial(self._fault, fault) for fault in FAULTS},
        }[measure]()

    def _one_stream(self):
        length = self._sizes.short
        answers = self._calm_load(3, length, length, streams=1).answers
        seconds = statistics.median(statistics.mean(answer.gaps()) for answer in answers)
        line = f"{seconds * 1e3:.2f} ms a token{self._of_bandwidth(seconds, 0, TARGET_SHARE)}"
        if theirs := self._known.transformers.get(self._name):
            line += f"; transformers {theirs.token_seconds * 1e3:.2f} ms"
        return line

    def _prompts(self):
        count, length = self._sizes.prompt_count, self._sizes.prompt
        self._calm_load(4, length, 1, streams=4)
        load = self._calm_load(count, length, 1, streams=count)
        line = f"{count * length / load.seconds:,.0f} tokens a second in {count} prompts of {length:,}"
        line += self._of_matmul_rate(load.seconds / count, length, TARGET_SHARE)
        if theirs := self._known.transformers.get(self._name):
            line += f"; transformers {theirs.prompt_rate:,.0f}"
        return line + _cached(load)

    def _many_streams(self, length, rounds):
        streams = self._options.streams
        load = self._calm_load(rounds * streams, length, length, streams)
        rate = self._known.throughputs[self._name, length] = len(load.answers) * length / load.seconds
        gap = statistics.fmean(gap for answer in load.answers for gap in answer.gaps())
        line = f"{rate:,.0f} output tokens a second, {rounds} x {streams} streams of {length:,} in and {length:,} out"
        if baseline := self._known.throughputs.get((self._baseline, length)):
            gain = rate / baseline
            line += f"; {gain:.2f} times bfloat16's{_verdict(gain >= TARGET_FP8_GAIN, TARGET_FP8_GAIN)}"
        return f"{line}; mean gap {gap * 1e3:.1f} ms; the client was busy {load.client_busy:.0%}{_cached(load)}"

    def _fault(self, fault):
        sizes = self._sizes
        return self._faulty_load(fault, sizes.fault_streams, sizes.short, sizes.fault_answer)[1]

    def _long_prompt(self):
        length = self._sizes.long_prompt
        load, pause = self._faulty_load("kill", 1, length, self._sizes.long_prompt_answer)
        (answer,) = load.answers
        first, gaps = answer.times[0] - answer.sent, sorted(answer.gaps())
        gap = statistics.mean(gaps[:-1])  # The longest is the kill's.
        line = f"{length:,} in: first token after {first:.1f} s, {length / first:,.0f} tokens a second"
        line += f"{self._of_matmul_rate(first, length)}; then {gap * 1e3:.2f} ms a token while a standby warms up"
        return f"{line}{self._of_bandwidth(gap, length)}; kill: {pause}"

    def _load(self, count, length, tokens, streams, fault=None):
        """The prompts are random, so no two share a block of the prefix cache."""
        vocabulary = range(self._model.config["vocab_size"])
        prompts = [random.choices(vocabulary, k=length) for _ in range(count)]
        return Load(self._server.url, prompts, tokens, streams, self._options.timeout, fault)

    def _calm_load(self, count, length, tokens, streams):
        last = self._server.last_incident_id()
        load = self._load(count, length, tokens, streams)
        if self._server.last_incident_id() != last:
            raise BenchmarkError(f"an incident with no fault: {self._server.status()['incidents'][-1]}")
        return load

    def _faulty_load(self, fault, streams, length, tokens):
        server = self._server
        last, victim = server.last_incident_id(), server.status()["ranks"][0]["pid"]
        inject = {
            "kill": partial(os.kill, victim, signal.SIGKILL),
            "freeze": partial(os.kill, victim, signal.SIGSTOP),
            "hang": partial(server.chaos, "hang", rank=0),
        }[fault]
        load = self._load(streams, length, tokens, streams, inject)
        incidents = [incident for incident in server.status()["incidents"] if incident["id"] > last]
        if [(each["cause"], each["requests_resumed"]) for each in incidents] != [(_CAUSES[fault], streams)]:
            raise BenchmarkError(f"the {fault} did not strike all {streams} streams once: {incidents}")
        (incident,), pause = incidents, max(max(answer.gaps()) for answer in load.answers)
        line = f"pause {pause:.3f} s"
        if target := TARGET_PAUSES.get(fault):
            line += _verdict(pause < target, f"{target} s")
        line += f"; found in {incident['detect_seconds']:.3f} s, {incident['recovery']} in"
        line += f" {incident['recover_seconds']:.3f} s, {incident['tokens_recomputed']:,} recomputed"
        return load, f"{line}; {streams} x {tokens} tokens, none lost"

    def _of_bandwidth(self, seconds, context, target=None):
        if not (limits := self._known.limits):
            return ""
        least = (self._model.weight_bytes_per_token() + self._model.cache_bytes(context)) / limits.bandwidth
        return f"; limit {least * 1e3:.2f} ms, so {_share(least / seconds, 'the bandwidth', target)}"

    def _of_matmul_rate(self, seconds, length, target=None):
        if not (limits := self._known.limits):
            return ""
        in_fp8 = self._model.format.startswith("fp8") and limits.fp8_rate
        least = self._model.prompt_flops(length) / (limits.fp8_rate if in_fp8 else limits.bfloat16_rate)
        share = _share(least / seconds, f"the {'FP8' if in_fp8 else 'bfloat16'} matmul rate", target)
        return f"; limit {length / least:,.0f}, so {share}"


def _share(share, of, target):
    return f"{share:.1%} of {of}" + (_verdict(share >= target, f"{target:.0%}") if target else "")


def _verdict(is_met, target):
    return f" (target {target}: {'met' if is_met else 'missed'})"


def _cached(load):
    """A request that was preempted may find its own blocks again."""
    tokens = sum(answer.cached_tokens for answer in load.answers)
    return f"; the prefix cache gave {tokens:,} tokens" if tokens else ""
