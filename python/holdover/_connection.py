"""One connection to the server. It never waits, so the blocking and the asyncio client can share it."""

import socket
import ssl
import time
from collections import deque

import httptools

from .errors import ConnectionFailed

RECEIVE_SIZE = 256 << 10
# Less than the server's keep-alive, and than that of the usual load balancers.
IDLE_SECONDS = 50
MAX_HEAD = 1 << 20


class NotReady(Exception):
    """The call is to be repeated once the socket can be written, or read."""

    def __init__(self, for_writing: bool) -> None:
        self.for_writing = for_writing


class Answer:
    """Receives one answer from the parser."""

    def __init__(self, has_body: bool) -> None:
        self.parser = httptools.HttpResponseParser(self)
        self.has_body = has_body
        self.status = self.head_size = 0
        self.headers: dict[str, str] = {}
        self.chunks: deque[bytes] = deque()
        self.is_complete = self.keeps_alive = False

    def feed(self, data: bytes) -> None:
        if not data:
            raise ConnectionFailed("the server closed the connection before its answer was complete")
        try:
            self.parser.feed_data(data)
        except httptools.HttpParserUpgrade as upgrade:
            self.chunks.append(data[upgrade.args[0] :])
        except httptools.HttpParserError as error:
            raise ConnectionFailed(f"the answer is not HTTP ({error}); check the server's URL") from error
        self.head_size += 0 if self.status else len(data)
        if self.head_size > MAX_HEAD:
            raise ConnectionFailed("the answer's headers do not end; check the server's URL")

    def on_header(self, name: bytes, value: bytes) -> None:
        self.headers[name.decode("latin-1").lower()] = value.decode("latin-1")

    def on_headers_complete(self) -> None:
        self.status, self.is_complete = self.parser.get_status_code(), not self.has_body

    def on_body(self, chunk: bytes) -> None:
        self.chunks.append(chunk)

    def on_message_complete(self) -> None:
        self.is_complete, self.keeps_alive = True, self.parser.should_keep_alive()
        # The two refer to each other, and would otherwise wait for the collector.
        del self.parser


class Connection:
    def __init__(self, family: int) -> None:
        self.socket = socket.socket(family)
        self.socket.setblocking(False)
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        # No call has a time limit here, so this is what notices a machine that has gone.
        for option, value in (("TCP_KEEPIDLE", 30), ("TCP_KEEPINTVL", 10), ("TCP_KEEPCNT", 6)):
            if hasattr(socket, option):
                self.socket.setsockopt(socket.IPPROTO_TCP, getattr(socket, option), value)
        self.idle_since = 0.0
        self.waiters = 0
        self.is_closed = False

    def send(self, data: bytes | memoryview) -> int:
        try:
            return self.socket.send(data)
        except OSError as error:
            raise explain(error, for_writing=True) from error

    def receive(self) -> bytes:
        try:
            return self.socket.recv(RECEIVE_SIZE)
        except OSError as error:
            raise explain(error, for_writing=False) from error

    def has_buffered(self) -> bool:
        """Whether TLS holds bytes of which the socket knows nothing."""
        return isinstance(self.socket, ssl.SSLSocket) and self.socket.pending() > 0

    def is_reusable(self) -> bool:
        try:
            self.socket.recv(1)
        except (BlockingIOError, ssl.SSLWantReadError):
            return time.monotonic() - self.idle_since < IDLE_SECONDS
        except OSError:
            return False
        return False

    def close(self) -> None:
        """The descriptor stays until its last waiter has woken, since its number could be reused."""
        self.is_closed = True
        if not self.waiters:
            return self.socket.close()
        try:
            self.socket.shutdown(socket.SHUT_RDWR)
        except OSError:
            # It is down already, which wakes them too.
            return

    def __del__(self) -> None:
        self.socket.close()


def explain(error: OSError, for_writing: bool) -> Exception:
    if isinstance(error, BlockingIOError):
        return NotReady(for_writing)
    if isinstance(error, (ssl.SSLWantReadError, ssl.SSLWantWriteError)):
        return NotReady(isinstance(error, ssl.SSLWantWriteError))
    return ConnectionFailed(f"the connection to the server broke: {error}")
