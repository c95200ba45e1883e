"""Background processes and services."""

from typing import Any

from .._request import Request, Seconds, millis
from .._server import Server
from ..models import ProcessInfo, ProcessOutput, parse
from . import runtime, sockets, streams, transport


class AsyncProcess:
    """A background process, by name. Its calls fail if there is none."""

    def __init__(self, owner: object, server: Server, path: str, name: str) -> None:
        # A lease that nothing refers to is released.
        self._owner, self._server, self._path = owner, server, path
        self.name = name

    async def info(self) -> ProcessInfo:
        return parse(ProcessInfo, await transport.call(self._server, Request("GET", self._path)))

    async def wait(self, timeout: Seconds | None = None) -> ProcessInfo:
        """Waits until it has ended or `timeout` has passed, and gives its state."""
        request = Request("POST", f"{self._path}/wait", json={"timeout_ms": millis(timeout)}, is_repeatable=True)
        return parse(ProcessInfo, await transport.call(self._server, request))

    def _output(self, offset: int) -> Request:
        return Request("GET", f"{self._path}/output", {"offset": offset, "encoding": "base64"})

    async def output(self, offset: int = 0) -> ProcessOutput:
        """What it has written from `offset` on. The last 1 MiB is kept."""
        return parse(ProcessOutput, await transport.call(self._server, self._output(offset)))

    @runtime.opens
    async def follow(self, offset: int = 0) -> streams.AsyncStream[ProcessOutput]:
        """Its output as it is written, until it ends."""

        def convert(name: str, data: Any) -> ProcessOutput | None:
            return parse(ProcessOutput, data) if name == "output" else None

        return await streams.follow(self._server, self._output(offset), convert)

    @runtime.opens
    async def attach(self, offset: int = 0) -> sockets.AsyncTerminal:
        """Its output from `offset` on, and a way to type."""
        response = await sockets.upgrade(self._server, Request("GET", f"{self._path}/attach", {"offset": offset}))
        return sockets.AsyncTerminal(response, offset)

    async def write(self, data: bytes | str = b"", *, close: bool = False) -> None:
        """Writes to its standard input, and with `close` then ends that."""
        await transport.call(self._server, Request("POST", f"{self._path}/stdin", {"close": close}, body=data))

    async def signal(self, signal: int) -> None:
        """Signals its process group."""
        await transport.call(self._server, Request("POST", f"{self._path}/signal", json={"signal": signal}))

    async def stop(self) -> None:
        """Sends SIGTERM, kills what is left of it after `service_grace`, and forgets it."""
        await transport.call(self._server, Request("DELETE", self._path))
