"""Finds cuts in the network between hosts that each still reach the front."""

import asyncio
from collections.abc import Iterable
from itertools import combinations

from rankguard.rpc.keeper import HostLostError, Reach
from rankguard.supervisor.cluster import Cluster


class Links:
    """Each host connects to the others' keepers. A firewall may never have allowed that, so only a link that has
    worked can count as cut."""

    def __init__(self, cluster: Cluster, seconds: float) -> None:
        self._cluster, self._seconds = cluster, seconds
        self._have_worked: set[tuple[str, str]] = set()

    async def find_cuts(self, hosts: Iterable[str]) -> list[tuple[str, str]]:
        """A host whose keeper does not answer is lost, and so in no cut."""
        if len(hosts := list(dict.fromkeys(hosts))) < 2:
            return []
        answers = await asyncio.gather(*(self._try_from(host, hosts) for host in hosts))
        works = {link: works for answer in answers for link, works in answer.items()}
        self._have_worked |= {link for link in works if works[link]}
        return [
            pair
            for pair in combinations(hosts, 2)
            if pair in works and pair[::-1] in works
            if any(link in self._have_worked and not works[link] for link in (pair, pair[::-1]))
        ]

    async def _try_from(self, host: str, hosts: list[str]) -> dict[tuple[str, str], bool]:
        cluster, others = self._cluster, [other for other in hosts if other != host]
        targets = [(cluster.address(other), cluster.port(other)) for other in others]
        try:
            answers = await cluster.keeper(host).call(Reach(targets, self._seconds))
        except HostLostError:
            return {}
        return {(host, other): answer for other, answer in zip(others, answers, strict=True)}
