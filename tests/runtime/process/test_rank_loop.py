"""The order in which a rank launches, reports and samples, over a scripted socket and card."""

from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from rankguard.rpc.messages import Inject, LastingFaults, Masks, Segment, Step
from rankguard.runtime.process import rank
from rankguard.runtime.step.runner import Launched

PAUSE = None  # In a script: the socket is empty until the rank has slept once.


class ScriptEndedError(Exception):
    pass


class Stage:
    """The socket, the runner and the faults. A card's step ends only when it is waited for, or the script is over."""

    def __init__(self, script, on_card):
        self.script, self.on_card, self.log = list(script), on_card, []

    def poll(self, seconds):
        return bool(self.script and self.script[0])

    def sleep(self, seconds):
        self.log.append("sleep")
        assert self.script.pop(0) is PAUSE

    def receive(self):
        if not (messages := [message for message in self.script if message]):
            raise ScriptEndedError
        del self.script[: self.script.index(messages[0]) + 1]
        return messages[0]

    def send(self, result):
        self.log.append(f"report {result}")

    def forward(self, step, faulty):
        self.log.append(f"forward {step.id}")

    def starved_seconds(self):
        return 0.0

    def sample(self, step, logits, starved_seconds):
        self.log.append(f"sample {step.id}{(step.segments[0].allowed or b'').decode()}")
        return Launched(step, SimpleNamespace(done=lambda: not self.on_card or not self.script), None, starved_seconds)

    def result(self, launched):
        return launched.step.id

    def before_step(self, step, runner, collectives):
        return None

    def inject(self, message):
        self.log.append("inject")


@pytest.fixture
def serve(monkeypatch):
    def serve(*script, on_card=True):
        stage = Stage(script, on_card)
        monkeypatch.setattr(rank, "Line", lambda *_: stage)
        monkeypatch.setattr(rank, "time", stage)
        with pytest.raises(ScriptEndedError):
            rank.Rank(Mock(), None, {})._serve(stage, None, stage)
        return ", ".join(stage.log)

    return serve


def step(number, **fields):
    return Step(0, number, [], [Segment(0, number, number + 1, samples=True)], follows=number - 1, **fields)


def test_every_step_that_comes_while_the_card_works_is_queued_behind_it(serve):
    assert serve(step(0), PAUSE, step(1), PAUSE, step(2)) == (
        "forward 0, sample 0, sleep, forward 1, sample 1, report 0, sleep, forward 2, sample 2, report 1, report 2"
    )


def test_a_cpu_rank_reports_at_once_and_never_spins(serve):
    log = serve(step(0), PAUSE, step(1), on_card=False)
    assert log == "forward 0, sample 0, report 0, forward 1, sample 1, report 1"


def test_the_pass_is_launched_before_the_masks_come_and_other_messages_may_come_first(serve):
    log = serve(step(0), step(1, masks_follow=True), Inject(0, LastingFaults()), Masks(0, 1, {0: b" masked"}))
    assert log == "forward 0, sample 0, forward 1, report 0, inject, sample 1 masked, report 1"


@pytest.mark.parametrize(
    ("rest", "error"),
    [
        ([step(1, masks_follow=True), step(2)], "the masks of step 1 were lost"),
        ([step(1, masks_follow=True), Masks(0, 2, {})], "the masks of step 1 were lost"),
        ([Masks(0, 1, {})], "step 1 was lost"),
    ],
)
def test_a_lost_message_is_an_error(serve, rest, error):
    with pytest.raises(ConnectionError, match=error):
        serve(step(0), *rest)
