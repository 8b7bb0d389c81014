"""Tells a request that kills replicas from its unlucky neighbours.

A request that was on two replicas as they died, with no new token between, is a suspect. One suspect at a time is on
trial, until its next token, and it is failed if its replica dies before that. So that nobody else's request is held
against it, it is the only one on that replica that has not yet had a token there.
"""

import asyncio

from rankguard.gateway.fleet import Fleet
from rankguard.gateway.replica import Replica
from rankguard.scheduler.request import RequestError

DEATHS_OF_A_SUSPECT = 2


class Suspicion:
    """Of one request."""

    def __init__(self, fleet: Fleet) -> None:
        self.deaths = 0  # Since its last new token.
        self._fleet = fleet
        self._is_on_trial = False

    @property
    def is_suspect(self) -> bool:
        return self.deaths >= DEATHS_OF_A_SUSPECT

    async def wait_for_turn(self) -> None:
        self._is_on_trial = self._is_on_trial or await self._fleet.trial.acquire()

    async def isolate(self, replica: Replica) -> bool:
        """Keeps others off it, and waits for its newest requests' tokens. False if it stops serving first."""
        self._fleet.reserved, heartbeats = replica, replica.heartbeats
        while replica.state == "serving" and replica in self._fleet.replicas:
            # A fresh beat shows that it had not frozen before the suspect came.
            if replica.heartbeats > heartbeats and all(link.has_advanced for link in replica.links):
                return True
            await asyncio.sleep(0.01)
        return False

    def admit_others(self) -> None:
        """A death then proves nothing, so a second trial keeps its replica to the end."""
        if self._is_on_trial and self.deaths == DEATHS_OF_A_SUSPECT:
            self._fleet.reserved = None

    def end_trial(self) -> None:
        """While it has no replica, it holds up no other suspect."""
        if self._is_on_trial:
            self._fleet.reserved, self._is_on_trial = None, False
            self._fleet.trial.release()

    def clear(self) -> None:
        self.deaths = 0
        self.end_trial()

    def count_death(self) -> None:
        self.deaths += 1
        if self._is_on_trial and self._fleet.reserved:
            problem = f"{self.deaths} replicas in a row died while they ran this request, so it is not tried again"
            raise RequestError(500, problem, retry=False)
