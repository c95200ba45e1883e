"""Lets the agents of one run share a scope's lease. After a handoff, each would otherwise wait for the other's."""

import asyncio
from dataclasses import dataclass, field

from agents import get_current_trace

from .. import AsyncHoldover, AsyncLease

Key = tuple[str, int]


@dataclass(eq=False)
class Turn:
    key: Key
    run: object
    """Kept, so that no other run gets its id."""
    lease: AsyncLease | None = None
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)
    at_work: set[object] = field(default_factory=set)
    """The sessions that have not begun to close. While there are any, others of the run may join."""
    members: set[object] = field(default_factory=set)


class Turns:
    def __init__(self, holdover: AsyncHoldover) -> None:
        self.holdover = holdover
        self.open: dict[Key, Turn] = {}

    async def join(self, session: object, scope: str, template: str | None) -> tuple[Turn, AsyncLease]:
        run = get_current_trace() or session
        key = (scope, id(run))
        turn = self.open.setdefault(key, Turn(key, run))
        turn.members.add(session)
        turn.at_work.add(session)
        try:
            async with turn.lock:
                turn.lease = turn.lease or await self.holdover.lease(scope, template=template)
        except BaseException:
            await self.leave(session, turn)
            raise
        return turn, turn.lease

    def wind_down(self, session: object, turn: Turn) -> None:
        turn.at_work.discard(session)
        if not turn.at_work and self.open.get(turn.key) is turn:
            del self.open[turn.key]

    async def leave(self, session: object, turn: Turn) -> None:
        self.wind_down(session, turn)
        turn.members.discard(session)
        if not turn.members and turn.lease:
            await turn.lease.release()
