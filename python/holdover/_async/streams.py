"""Answers that arrive bit by bit: downloads, events, and the output of commands."""

import codecs
import json
from base64 import b64decode
from collections.abc import AsyncIterator, Callable
from typing import Any, Generic, TypeVar

from typing_extensions import Self

from .._request import Request, segment
from .._server import Server
from ..errors import ConnectionFailed, HoldoverError
from ..models import Chunk, Exit, Receipt, parse
from . import runtime, transport

T = TypeVar("T")

Events = AsyncIterator[tuple[str, Any]]


class AsyncStream(Generic[T]):
    """Items as they come. It is closed at the end of a loop over it, or of a `with` block."""

    def __init__(self, response: transport.AsyncResponse, items: AsyncIterator[T]) -> None:
        self._response, self._items = response, items

    async def __aiter__(self) -> AsyncIterator[T]:
        try:
            async for item in self._items:
                yield item
        finally:
            self._response.close()

    async def __anext__(self) -> T:
        return await self._items.__anext__()

    async def close(self) -> None:
        """Stops it. A command is killed, and a cell is interrupted."""
        self._response.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()


async def download(server: Server, request: Request) -> AsyncStream[bytes]:
    response = await transport.begin(server, request)
    return AsyncStream(response, response.chunks())


async def listen(server: Server, request: Request) -> tuple[transport.AsyncResponse, Events]:
    request.headers += "Accept: text/event-stream\r\n"
    response = await transport.begin(server, request)
    return response, read_events(response)


async def read_events(response: transport.AsyncResponse) -> Events:
    pending = bytearray()
    async for chunk in response.chunks():
        searched = max(len(pending) - 1, 0)
        pending += chunk
        while (end := pending.find(b"\n\n", searched)) >= 0:
            name, is_event, data = pending[:end].removeprefix(b"event: ").partition(b"\ndata: ")
            del pending[: end + 2]
            searched = 0
            if name == b"error":
                response.close()
                raise HoldoverError.from_problem(json.loads(data))
            if is_event:
                yield name.decode(), json.loads(data)


async def follow(server: Server, request: Request, convert: Callable[[str, Any], T | None]) -> AsyncStream[T]:
    """The events that `convert` makes something of."""
    response, events = await listen(server, request)

    async def items() -> AsyncIterator[T]:
        async for name, data in events:
            if (item := convert(name, data)) is not None:
                yield item

    return AsyncStream(response, items())


class AsyncExecution(AsyncStream[Chunk | Exit | Receipt]):
    """A running command. It gives each `Chunk` of output, then its `Exit`, and for a whole turn the `Receipt`."""

    def __init__(self, server: Server, response: transport.AsyncResponse, events: Events, command: str) -> None:
        super().__init__(response, command_events(events))
        self._server, self._path = server, f"/v1/commands/{segment(command)}"

    async def write(self, content: runtime.Content = b"", *, close: bool = False) -> None:
        """Feeds a command that has `stdin_open`. Read its output meanwhile, or it stops reading."""
        await transport.call(self._server, Request("POST", f"{self._path}/stdin", {"close": close}, body=content))

    async def signal(self, signal: int) -> None:
        """Signals its process group."""
        await transport.call(self._server, Request("POST", f"{self._path}/signal", json={"signal": signal}))


async def command_events(events: Events) -> AsyncIterator[Chunk | Exit | Receipt]:
    decoders = {name: codecs.getincrementaldecoder("utf-8")("replace") for name in ("stdout", "stderr")}
    async for name, data in events:
        if name in ("stdout", "stderr"):
            piece = b64decode(data["data"])
            yield Chunk(name, piece, decoders[name].decode(piece))  # type: ignore[arg-type]
        elif name in ("exit", "receipt"):
            yield parse(Exit, data) if name == "exit" else parse(Receipt, data)


async def execute(server: Server, request: Request) -> AsyncExecution:
    response, events = await listen(server, request)
    async for _, started in events:
        return AsyncExecution(server, response, events, started["id"])
    raise ConnectionFailed("the server ended its answer before the command began")
