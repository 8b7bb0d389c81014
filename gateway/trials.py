"""Tells a request that kills replicas from its unlucky neighbours.

A request is a suspect once two replicas have died while running it, with no new token in between. One suspect at a time
runs in a trial, which lasts until its next token, and it fails if its replica dies before that. Every other request on
that replica has already had a token there, so the suspect is not blamed for another request's kill.
"""

import asyncio

from rankguard.gateway.fleet import Fleet
from rankguard.gateway.replica import Replica
from rankguard.scheduler.request import RequestError

DEATHS_OF_A_SUSPECT = 2


class Suspicion:
    """The evidence against one request."""

    def __init__(self, fleet: Fleet) -> None:
        self.deaths = 0  # The replicas that have died under the request since its last new token.
        self._fleet = fleet
        self._is_on_trial = False

    @property
    def is_suspect(self) -> bool:
        return self.deaths >= DEATHS_OF_A_SUSPECT

    async def wait_for_turn(self) -> None:
        self._is_on_trial = self._is_on_trial or await self._fleet.trial.acquire()

    async def isolate(self, replica: Replica) -> bool:
        """Reserves the replica, and waits until all its requests have had a token. False if it stops serving first."""
        self._fleet.reserved, heartbeats = replica, replica.heartbeats
        while replica.state == "serving" and replica in self._fleet.replicas:
            # A fresh heartbeat shows that the replica had not frozen before the suspect came.
            if replica.heartbeats > heartbeats and all(link.has_advanced for link in replica.links):
                return True
            await asyncio.sleep(0.01)
        return False

    def admit_others(self) -> None:
        """Ends the reservation, in a first trial only.

        A death then proves nothing, so a second trial keeps its replica.
        """
        if self._is_on_trial and self.deaths == DEATHS_OF_A_SUSPECT:
            self._fleet.reserved = None

    def end_trial(self) -> None:
        """Releases the replica and the turn, so that a suspect that is not running holds up no other."""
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
