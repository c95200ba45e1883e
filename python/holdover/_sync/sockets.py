# Generated from _async/sockets.py. Edit that.
"""The two WebSockets: terminals, and tunnels to a sandbox's ports."""

import json
import os
from base64 import b64encode
from collections.abc import Iterator

from typing_extensions import Self
from wsproto import connection, events

from .._request import Request
from .._server import Server
from ..errors import ConnectionFailed, HoldoverError
from ..models import ProcessInfo, parse
from . import runtime, transport

MESSAGE_SIZE = 64 << 10


def upgrade(server: Server, request: Request) -> transport.Response:
    key = b64encode(os.urandom(16)).decode()
    request.headers = (
        f"Connection: Upgrade\r\nUpgrade: websocket\r\nSec-WebSocket-Version: 13\r\nSec-WebSocket-Key: {key}\r\n"
    )
    response = transport.begin(server, request)
    if response.answer.status != 101:
        response.close()
        raise ConnectionFailed("the server's answer is no WebSocket; a proxy in front of it must pass those on")
    return response


class Socket:
    """Bytes both ways. One thread or task may read while others write."""

    def __init__(self, response: transport.Response) -> None:
        self._connection = response.connection
        self._protocol = connection.Connection(
            connection.ConnectionType.CLIENT, trailing_data=b"".join(response.answer.chunks)
        )
        self._sending, self._has_ended, self._text = runtime.Lock(), False, ""

    def _send(self, event: events.Event) -> None:
        with self._sending:
            if self._protocol.state is not connection.ConnectionState.OPEN:
                raise ConnectionFailed("the other end has closed")
            transport.send(self._connection, self._protocol.send(event))

    def write(self, data: bytes | str) -> None:
        data = data.encode() if isinstance(data, str) else data
        for start in range(0, len(data), MESSAGE_SIZE):
            self._send(events.BytesMessage(data[start : start + MESSAGE_SIZE]))

    def read(self) -> bytes:
        """The next bytes, or none at the end."""
        is_between_messages = True
        while not self._has_ended:
            event = next(self._protocol.events(), None)
            if event is None:
                self._protocol.receive_data(transport.receive(self._connection) or None)
            elif isinstance(event, events.BytesMessage):
                if event.data:
                    return bytes(event.data)
                self._has_ended = event.message_finished and is_between_messages
                is_between_messages = False
            elif isinstance(event, events.TextMessage):
                self._text += event.data
                if event.message_finished:
                    news, self._text = self._text, ""
                    self._hear(news)
            elif isinstance(event, events.Ping) and not self._sending.locked():
                self._send(event.response())
            elif isinstance(event, events.CloseConnection):
                self._has_ended = True
                if event.code != 1000:
                    code = event.reason if event.code == 1011 else ConnectionFailed.code
                    raise HoldoverError.from_problem({"code": code, "detail": f"the connection broke off: {code}"})
        return b""

    def _hear(self, news: str) -> None:
        """Takes a text message, which only a terminal gets."""

    def __iter__(self) -> Iterator[bytes]:
        while data := self.read():
            yield data

    def close(self) -> None:
        self._connection.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class Terminal(Socket):
    """An attachment to a process: write keys, and read its output. Closing it leaves the process running."""

    exit: ProcessInfo | None = None
    """How the process ended, once all of its output has been read."""

    def __init__(self, response: transport.Response, offset: int) -> None:
        super().__init__(response)
        self.offset = offset
        """Where to attach again, to go on from here."""

    def read(self) -> bytes:
        data = super().read()
        self.offset += len(data)
        return data

    def resize(self, columns: int, rows: int) -> None:
        self._send(events.TextMessage(json.dumps({"columns": columns, "rows": rows})))

    def _hear(self, news: str) -> None:
        message = json.loads(news)
        if message["type"] == "error":
            raise HoldoverError.from_problem(message)
        if message["type"] == "exit":
            self.exit = parse(ProcessInfo, message)
        elif message["type"] == "skipped":
            self.offset = message["offset"]


class Tunnel(Socket):
    """A TCP connection to a port in a sandbox."""

    def end_writing(self) -> None:
        """Tells the other end that nothing more comes. Reading goes on."""
        self._send(events.BytesMessage(bytearray()))
