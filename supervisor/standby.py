"""Keeps a second group connected, mapped and asleep, and builds another whenever it is used or dies."""

import asyncio
import logging
from collections.abc import Callable

from rankguard.supervisor.group import Group
from rankguard.supervisor.pace import back_off

logger = logging.getLogger("rankguard")

# Forking a group at once would take the cores from the first steps after a failover.
TOKENS_FIRST_SECONDS = 0.25


class Standby:
    def __init__(self) -> None:
        self.group: Group | None = None
        self._keeping: asyncio.Task[None] | None = None

    def keep(self, new_group: Callable[[], Group]) -> None:
        self._keeping = asyncio.create_task(self._keep(new_group))

    def stop(self) -> None:
        if self._keeping:
            self._keeping.cancel()

    def take(self) -> Group | None:
        """Stops building, and hands over the group there is. It may still be warming, or have just failed."""
        self.stop()
        group, self.group = self.group, None
        return group

    async def _keep(self, new_group: Callable[[], Group]) -> None:
        failures = 0
        while True:
            await asyncio.sleep(max(TOKENS_FIRST_SECONDS, back_off(failures, first=0.25, longest=30)))
            group = self.group = new_group()
            await group.settled.wait()
            failures = 0 if group.is_ready else failures + 1
            await group.failed.wait()
            assert group.verdict
            who = "the standby" if group.verdict.rank is None else f"standby rank {group.verdict.rank}"
            logger.warning("%s failed (%s: %s); building another", who, group.verdict.cause, group.verdict.detail)
            await group.fence()
            self.group = None
