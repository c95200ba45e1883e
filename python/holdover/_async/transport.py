"""HTTP/1.1 on kept connections, with retries. A general client costs more than a short command does."""

import errno
import inspect
import json
import os
import random
import socket
import ssl
import time
from collections.abc import AsyncIterator
from typing import Any

from .._connection import Answer, Connection, NotReady, explain
from .._request import Request
from .._server import MAX_IDLE_CONNECTIONS, Address, Server
from ..errors import ConnectionFailed, HoldoverError
from . import runtime

CONNECT_SECONDS = 10
RETRY_DELAYS = (0.05, 0.2, 0.5, 1, 2)
UPLOAD_PIECE = 1 << 20
# The server did nothing with a request that gets one of these.
NOT_STARTED = ("queue_full", "exhausted", "closed", "replica_unreachable")


async def wait(connection: Connection, for_writing: bool, timeout: float | None = None) -> None:
    if connection.is_closed:
        raise ConnectionFailed("the connection has been closed")
    connection.waiters += 1
    try:
        if not await runtime.wait_for(connection.socket.fileno(), for_writing, timeout):
            raise ConnectionFailed(f"the server did not answer within {timeout} s")
    finally:
        connection.waiters -= 1
        if connection.is_closed:
            connection.close()


async def send(connection: Connection, data: bytes | memoryview, timeout: float | None = None) -> None:
    left = memoryview(data)
    while left:
        try:
            left = left[connection.send(left) :]
        except NotReady as blocked:
            await wait(connection, blocked.for_writing, timeout)


async def receive(connection: Connection, timeout: float | None = None) -> bytes:
    for_writing = False
    while True:
        if not connection.has_buffered():
            await wait(connection, for_writing, timeout)
        try:
            return connection.receive()
        except NotReady as blocked:
            for_writing = blocked.for_writing


async def connect(server: Server, address: Address) -> Connection:
    failure: Exception | None = None
    try:
        found = await runtime.blocking(socket.getaddrinfo, address.host, address.port, 0, socket.SOCK_STREAM)
    except OSError as error:
        found, failure = [], error
    for family, *_, place in found:
        try:
            server.connections.add(connection := Connection(family))
            if (code := connection.socket.connect_ex(place)) == errno.EINPROGRESS:
                await wait(connection, True, CONNECT_SECONDS)
                code = connection.socket.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)
            if code:
                raise OSError(code, os.strerror(code))
            if address.tls:
                await secure(connection, address.tls, address.host)
            return connection
        except OSError as error:
            failure = error
    raise ConnectionFailed(f"cannot reach {address.url}: {failure}; is `holdover serve` running there?") from failure


async def secure(connection: Connection, tls: ssl.SSLContext, host: str) -> None:
    connection.socket = secured = tls.wrap_socket(
        connection.socket, server_hostname=host, do_handshake_on_connect=False
    )
    while True:
        try:
            return secured.do_handshake()
        except OSError as error:
            if not isinstance(blocked := explain(error, False), NotReady):
                raise
            await wait(connection, blocked.for_writing, CONNECT_SECONDS)


class AsyncResponse:
    """An answer whose headers have come. Its connection is kept for the next request once all of it has."""

    def __init__(self, server: Server, connection: Connection, answer: Answer, timeout: float | None) -> None:
        self.server, self.connection, self.answer, self.timeout = server, connection, answer, timeout
        self.is_open = True

    async def chunks(self) -> AsyncIterator[bytes]:
        while chunk := await self.next_chunk():
            yield chunk

    async def next_chunk(self) -> bytes:
        answer = self.answer
        try:
            while not answer.chunks and not answer.is_complete:
                answer.feed(await receive(self.connection, self.timeout))
        except BaseException:
            self.close()
            raise
        if answer.is_complete:
            self.close()
        return answer.chunks.popleft() if answer.chunks else b""

    async def read(self) -> bytes:
        pieces = []
        while chunk := await self.next_chunk():
            pieces.append(chunk)
        return b"".join(pieces)

    def close(self) -> None:
        was_open, self.is_open = self.is_open, False
        if was_open and self.answer.keeps_alive and len(self.server.idle) < MAX_IDLE_CONNECTIONS:
            self.connection.idle_since = time.monotonic()
            self.server.idle.append(self.connection)
        elif was_open:
            self.connection.close()

    async def raise_problem(self) -> None:
        """Raises the server's problem, if that is what this is."""
        if self.answer.headers.get("content-type") == "application/problem+json":
            raise HoldoverError.from_problem(json.loads(await self.read()))


def take_idle(server: Server) -> Connection | None:
    while True:
        try:
            connection = server.idle.pop()
        except IndexError:
            return None
        if connection.is_reusable():
            return connection


async def upload(connection: Connection, content: Any) -> None:
    is_file = hasattr(content, "read") and not inspect.iscoroutinefunction(content.read)
    source = iter(lambda: content.read(UPLOAD_PIECE) or None, None) if is_file else content
    async for chunk in runtime.chunks(source):
        if data := chunk.encode() if isinstance(chunk, str) else bytes(chunk):
            await send(connection, b"%x\r\n%b\r\n" % (len(data), data))
    # If the source fails, this is never sent, and so the server keeps nothing.
    await send(connection, b"0\r\n\r\n")


async def exchange(server: Server, address: Address, connection: Connection, request: Request) -> AsyncResponse:
    body, answer = request.body, Answer(has_body=request.method != "HEAD")
    head = f"{request.method} {address.prefix}{request.target()} HTTP/1.1\r\n{address.headers}{request.headers}"
    if request.json is not None:
        body, head = request.encode_json(), f"{head}Content-Type: application/json\r\n"
    is_whole = False
    try:
        try:
            if not isinstance(body, bytes):
                await send(connection, f"{head}Transfer-Encoding: chunked\r\n\r\n".encode())
                await upload(connection, body)
            elif len(body) < UPLOAD_PIECE:
                await send(connection, f"{head}Content-Length: {len(body)}\r\n\r\n".encode() + body, request.timeout)
            else:
                await send(connection, f"{head}Content-Length: {len(body)}\r\n\r\n".encode())
                await send(connection, body)
            is_whole = True
        except ConnectionFailed as error:
            # A server that refuses an upload answers and hangs up. A failure of the source is raised as it is.
            if not isinstance(error.__cause__, (BrokenPipeError, ConnectionResetError)):
                raise
        while not answer.status:
            answer.feed(await receive(connection, request.timeout))
    except BaseException:
        connection.close()
        raise
    response = AsyncResponse(server, connection, answer, request.timeout)
    answer.keeps_alive &= is_whole
    return response


async def perform(server: Server, request: Request, is_buffered: bool, is_checked: bool = True) -> Any:
    """The answer's body, or the `AsyncResponse`. A request is repeated where that is safe."""
    if isinstance(request.body, (str, bytearray, memoryview)):
        request.body = request.body.encode() if isinstance(request.body, str) else bytes(request.body)
    delays = iter(RETRY_DELAYS)
    try:
        while True:
            address, is_sent = server.address or await runtime.blocking(server.find), False
            try:
                connection = take_idle(server) or await connect(server, address)
                is_sent = True
                response = await exchange(server, address, connection, request)
                if response.answer.status >= 300:
                    await check(response, address, is_checked)
                return await response.read() if is_buffered else response
            except HoldoverError as error:
                delay = next(delays, None)
                is_lost = not is_sent or (error.status == 401 and isinstance(request.body, bytes))
                has_moved = is_lost and await runtime.blocking(server.forget_if_gone)
                if delay is None or not (has_moved or may_repeat(request, error, is_sent)):
                    raise
            await runtime.sleep(delay * random.uniform(0.75, 1.25))
    except BaseException as error:
        # Nobody will read the answer, so the work must not go on.
        if request.on_cancel and (isinstance(error, ConnectionFailed) or not isinstance(error, HoldoverError)):
            request.on_cancel()
        raise


async def check(response: AsyncResponse, address: Address, is_checked: bool) -> None:
    await response.raise_problem()
    if is_checked:
        status = response.answer.status
        response.close()
        kind = ConnectionFailed if status in (502, 503, 504) else HoldoverError
        error = kind(f"{address.url} answered {status}, and not as Holdover does; check the URL and any proxy")
        error.status = status
        raise error


def may_repeat(request: Request, error: HoldoverError, is_sent: bool) -> bool:
    if not is_sent:
        return not isinstance(error.__cause__, ssl.SSLError)
    is_unknown = isinstance(error, ConnectionFailed) or error.code == "replica_lost"
    is_safe = request.is_repeatable or request.method == "GET"
    return (
        isinstance(request.body, bytes)
        and error.result is None
        and (error.code in NOT_STARTED or is_unknown and is_safe)
    )


async def begin(server: Server, request: Request, is_checked: bool = True) -> AsyncResponse:
    response: AsyncResponse = await perform(server, request, is_buffered=False, is_checked=is_checked)
    return response


async def fetch(server: Server, request: Request) -> bytes:
    body: bytes = await perform(server, request, is_buffered=True)
    return body


async def call(server: Server, request: Request) -> Any:
    """The answer as JSON, or `None` if it is empty."""
    return json.loads(await fetch(server, request) or b"null")
