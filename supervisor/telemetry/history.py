"""The last minutes of the token counter, so that a dashboard that is opened late has something to plot."""

from collections import deque

from rankguard.supervisor.telemetry.status import Reading

READING_SECONDS, KEPT_SECONDS = 1.0, 300.0


class TokenHistory:
    def __init__(self) -> None:
        self.readings: deque[Reading] = deque()

    def note(self, time: float, tokens: int) -> None:
        readings = self.readings
        if readings and time < readings[-1].time:  # The host's clock was set back.
            readings.clear()
        if readings and time - readings[-1].time < READING_SECONDS:
            return
        if len(readings) > 1 and readings[-2].tokens == tokens:  # An idle stretch needs only its two ends.
            readings.pop()
        readings.append(Reading(time, tokens))
        while len(readings) > 1 and readings[1].time < time - KEPT_SECONDS:
            readings.popleft()
