"""A middleware for FastAPI and Starlette, which gives each request its user's sandbox.

app.add_middleware(Sandboxes, holdover=AsyncHoldover(), scope_of=lambda request: f"user:{request.user.id}")

@app.post("/chat")
async def chat(sandbox: Annotated[LazyLease, Depends()]):
    lease = await sandbox.get()
"""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field

from starlette.requests import HTTPConnection
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from typing_extensions import Unpack

from . import AsyncHoldover, AsyncLease, Holdover
from ._async.runtime import opens
from ._options import LeaseOptions
from .errors import HoldoverError, InvalidSettings, LeaseEnded

__all__ = ["LazyLease", "Sandboxes"]

ScopeOf = Callable[[HTTPConnection], str | Awaitable[str]]

KEY = "holdover.lease"


@dataclass
class _Slot:
    """One request's lease."""

    holdover: AsyncHoldover
    scope_of: ScopeOf
    lease: AsyncLease | None = None
    options: LeaseOptions | None = None
    is_over: bool = False
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)

    def release(self) -> None:
        """Does not wait, so that nothing can cancel it."""
        lease, self.lease = self.lease, None
        if lease:
            lease._session.abandon(lease._path)

    def end(self) -> None:
        self.is_over = True
        self.release()


class LazyLease:
    """The request's lease, which is taken on first use and released when the response's body ends.

    In FastAPI it is a dependency, and in Starlette it is `LazyLease(request)`.
    """

    def __init__(self, connection: HTTPConnection) -> None:
        if KEY not in connection.scope:
            raise InvalidSettings("a handler asks for a LazyLease; add holdover.asgi.Sandboxes to its app")
        self._connection = connection
        self._slot: _Slot = connection.scope[KEY]

    async def scope(self) -> str:
        """The scope that the middleware's function gives for this request."""
        scope = self._slot.scope_of(self._connection)
        return scope if isinstance(scope, str) else await scope

    async def get(self, **options: Unpack[LeaseOptions]) -> AsyncLease:
        """A lease that is live. The options of the request's first one count for all that follow.

        If that has ended since, another is taken once it is saved. If it could not be, this raises once.
        """
        slot = self._slot
        async with slot.lock:
            if lease := slot.lease:
                try:
                    await lease.renew()
                except HoldoverError as error:
                    if error.status != 410:
                        raise
                    slot.lease = None
                    await _report_failed_save(lease)
            if not slot.lease and not slot.is_over:
                slot.options = options if slot.options is None else slot.options
                slot.lease = await slot.holdover.lease(await self.scope(), **slot.options)
            if slot.is_over or not slot.lease:
                slot.release()
                raise LeaseEnded("the response has ended; for work that outlives it, use `lease.spawn` or a hold")
            return slot.lease

    @opens
    async def turn(self, **options: Unpack[LeaseOptions]) -> AsyncLease:
        """A lease of its own, for one message of a WebSocket. It releases any from `get`, which it would wait for."""
        self._slot.release()
        merged: LeaseOptions = {**(self._slot.options or {}), **options}
        return await self._slot.holdover.lease(await self.scope(), **merged)


async def _report_failed_save(lease: AsyncLease) -> None:
    try:
        await lease.receipt()
    except LeaseEnded:
        # It was discarded, so no save was meant.
        return


class Sandboxes:
    """Lets handlers take a `LazyLease`. It opens `holdover` when the app starts, and closes it at shutdown.

    `scope_of` says whose sandbox a request gets. It runs after routing and authentication, and only for a handler that
    asks for a lease. It may be a coroutine function, and may raise `HTTPException`.
    """

    def __init__(self, app: ASGIApp, holdover: AsyncHoldover | Holdover, scope_of: ScopeOf) -> None:
        self.app, self.holdover, self.scope_of = app, AsyncHoldover.sharing(holdover), scope_of

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return await self.live(scope, receive, send)
        slot = scope[KEY] = _Slot(self.holdover, self.scope_of)
        has_answered = False

        async def send_and_release(message: Message) -> None:
            nonlocal has_answered
            has_answered = True
            await send(message)
            is_last = message["type"] == "http.response.body" and not message.get("more_body")
            if is_last or message["type"] in ("http.response.pathsend", "websocket.close"):
                slot.end()

        try:
            await self.app(scope, receive, send_and_release)
        except HoldoverError as error:
            if has_answered or scope["type"] != "http":
                raise
            await _problem(error)(scope, receive, send)
        finally:
            slot.end()

    async def live(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def receive_and_prepare() -> Message:
            message = await receive()
            if message["type"] == "lifespan.startup":
                await self.holdover.__aenter__()
            else:
                # Before the app's own shutdown, which may close what these tasks use.
                await self.holdover.join()
            return message

        async def close_and_send(message: Message) -> None:
            # The server may exit as soon as it has this message.
            if message["type"] != "lifespan.startup.complete":
                await self.holdover.__aexit__(None)
            await send(message)

        await self.app(scope, receive_and_prepare, close_and_send)


def _problem(error: HoldoverError) -> JSONResponse:
    # The gateway's own token, or its settings, are no fault of its caller's.
    status = 502 if error.status in (None, 401) else error.status
    body = {"type": "about:blank", "status": status, "code": error.code, "detail": str(error)}
    headers = {"Retry-After": "1"} if status in (429, 503) else None
    return JSONResponse(body, status or 502, headers, "application/problem+json")
