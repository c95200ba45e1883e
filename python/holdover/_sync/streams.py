# Generated from _async/streams.py. Edit that.
"""Answers that arrive bit by bit: downloads, events, and the output of commands."""

import codecs
import json
from base64 import b64decode
from collections.abc import Callable, Iterator
from typing import Any, Generic, TypeVar

from typing_extensions import Self

from .._request import Request, segment
from .._server import Server
from ..errors import ConnectionFailed, HoldoverError
from ..models import Chunk, Exit, Receipt, parse
from . import runtime, transport

T = TypeVar("T")

Events = Iterator[tuple[str, Any]]


class Stream(Generic[T]):
    """Items as they come. It is closed at the end of a loop over it, or of a `with` block."""

    def __init__(self, response: transport.Response, items: Iterator[T]) -> None:
        self._response, self._items = response, items

    def __iter__(self) -> Iterator[T]:
        try:
            for item in self._items:
                yield item
        finally:
            self._response.close()

    def __next__(self) -> T:
        return self._items.__next__()

    def close(self) -> None:
        """Stops it. A command is killed, and a cell is interrupted."""
        self._response.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def download(server: Server, request: Request) -> Stream[bytes]:
    response = transport.begin(server, request)
    return Stream(response, response.chunks())


def listen(server: Server, request: Request) -> tuple[transport.Response, Events]:
    request.headers += "Accept: text/event-stream\r\n"
    response = transport.begin(server, request)
    return response, read_events(response)


def read_events(response: transport.Response) -> Events:
    pending = bytearray()
    for chunk in response.chunks():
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


def follow(server: Server, request: Request, convert: Callable[[str, Any], T | None]) -> Stream[T]:
    """The events that `convert` makes something of."""
    response, events = listen(server, request)

    def items() -> Iterator[T]:
        for name, data in events:
            if (item := convert(name, data)) is not None:
                yield item

    return Stream(response, items())


class Execution(Stream[Chunk | Exit | Receipt]):
    """A running command. It gives each `Chunk` of output, then its `Exit`, and for a whole turn the `Receipt`."""

    def __init__(self, server: Server, response: transport.Response, events: Events, command: str) -> None:
        super().__init__(response, command_events(events))
        self._server, self._path = server, f"/v1/commands/{segment(command)}"

    def write(self, content: runtime.Content = b"", *, close: bool = False) -> None:
        """Feeds a command that has `stdin_open`. Read its output meanwhile, or it stops reading."""
        transport.call(self._server, Request("POST", f"{self._path}/stdin", {"close": close}, body=content))

    def signal(self, signal: int) -> None:
        """Signals its process group."""
        transport.call(self._server, Request("POST", f"{self._path}/signal", json={"signal": signal}))


def command_events(events: Events) -> Iterator[Chunk | Exit | Receipt]:
    decoders = {name: codecs.getincrementaldecoder("utf-8")("replace") for name in ("stdout", "stderr")}
    for name, data in events:
        if name in ("stdout", "stderr"):
            piece = b64decode(data["data"])
            yield Chunk(name, piece, decoders[name].decode(piece))  # type: ignore[arg-type]
        elif name in ("exit", "receipt"):
            yield parse(Exit, data) if name == "exit" else parse(Receipt, data)


def execute(server: Server, request: Request) -> Execution:
    response, events = listen(server, request)
    for _, started in events:
        return Execution(server, response, events, started["id"])
    raise ConnectionFailed("the server ended its answer before the command began")
