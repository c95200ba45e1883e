# Generated from _async/client.py. Edit that.
"""The client."""

import json
import os
import re
import string
from collections.abc import Mapping
from typing import Any
from urllib.parse import quote

from typing_extensions import Self, Unpack

from .._options import Command, LeaseOptions, TurnOptions, encode, launch, trace_header
from .._request import Path, Request, segment
from .._server import Server
from .._session import Session
from ..errors import InvalidRequest
from ..models import PortAnswer, ToolAnswer, Turn, Usage, parse
from . import runtime, sockets, streams, transport
from .lease import Lease
from .scopes import Scopes, scope_path

Report = dict[str, Any]
"""JSON, as `/openapi.json` describes it."""

TOKEN = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)
OWN_HEADERS = ("host", "authorization", "content-length", "transfer-encoding")


class Holdover(Scopes):
    """A client of a Holdover server. Threads and tasks may share one.

    It uses `url` or HOLDOVER_URL, else a server that runs on the same data directory, else it starts a private one,
    which ends with this program. The other arguments are the command line's options of those names.
    """

    def __init__(
        self,
        url: str | None = None,
        token: str | None = None,
        *,
        config: Path | None = None,
        data_dir: Path | None = None,
        tenant: str | None = None,
    ) -> None:
        given = {"config": config, "data-dir": data_dir, "tenant": tenant}
        options = [f"--{name}={os.fspath(value)}" for name, value in given.items() if value is not None]
        self._session = Session(Server(url, token, options))

    @classmethod
    def sharing(cls, other: Any) -> Self:
        """A client on the same server and connections as another, which may be blocking or not. They close together."""
        client = cls.__new__(cls)
        client._session = other._session
        return client

    def __enter__(self) -> Self:
        self._session.server.is_closed = False
        runtime.blocking(self._session.server.find)
        self._session.depth += 1
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        self._session.depth -= 1
        if not self._session.depth:
            self._close(is_patient=not failure or issubclass(failure, Exception))

    def close(self) -> None:
        """Waits for spawned work and for holds, and releases every lease. A private server saves them all, and ends."""
        self._close(is_patient=True)

    def _close(self, is_patient: bool) -> None:
        self.join()
        runtime.blocking(self._session.close, is_patient)

    def join(self) -> None:
        """Waits for all that `spawn` has started."""
        runtime.join(self._session.tasks)
        runtime.blocking(self._session.join_threads)

    def _acquire(self, kind: str, subject: str, options: LeaseOptions) -> Lease:
        request = Request("POST", "/v1/leases", json={kind: subject, **encode(options)}, headers=trace_header(options))
        request = self._session.keyed(request, scope_path(subject))
        self._session.acquiring[id(request)] = request
        try:
            return Lease(self._session, transport.call(self._session.server, request))
        finally:
            self._session.acquiring.pop(id(request), None)

    def lease(self, scope: str, **options: Unpack[LeaseOptions]) -> Lease:
        """Waits for the scope's turn, and gives its sandbox, with all that earlier turns wrote."""
        return self._acquire("scope", scope, options)

    def lease_container(self, container: str, **options: Unpack[LeaseOptions]) -> Lease:
        """Takes a turn with a container of the operator's own, which is never saved or removed."""
        return self._acquire("container", container, options)

    def exec(self, scope: str, command: Command, **options: Unpack[TurnOptions]) -> Turn:
        """A whole turn: waits for the scope, runs a command, and saves."""
        body = launch(command, options, encoding="base64")
        request = Request("POST", f"{scope_path(scope)}/exec", json=body, headers=trace_header(options))
        return parse(Turn, transport.call(self._session.server, self._session.keyed(request, scope_path(scope))))

    def stream(
        self, scope: str, command: Command, *, stdin_open: bool = False, **options: Unpack[TurnOptions]
    ) -> streams.Execution:
        """The same, with the output streamed."""
        body = launch(command, options, encoding="base64", stdin_open=stdin_open)
        request = Request("POST", f"{scope_path(scope)}/exec", json=body, headers=trace_header(options))
        return streams.execute(self._session.server, request)

    def call_tool(
        self, scope: str, tool: str, arguments: Mapping[str, Any], *, template: str | None = None
    ) -> ToolAnswer:
        """Calls one of the MCP tools, as a whole turn."""
        path = f"{scope_path(scope)}/tools/{segment(tool)}"
        return parse(ToolAnswer, self._call("POST", path, {"template": template}, json=arguments))

    def fetch(
        self,
        scope: str,
        port: int,
        target: str = "/",
        *,
        method: str = "GET",
        headers: Mapping[str, str] | None = None,
        body: runtime.Content = b"",
    ) -> PortAnswer:
        """Makes a request to a server in the sandbox. `target` is its path and query."""
        given = {name: value for name, value in (headers or {}).items() if name.lower() not in OWN_HEADERS}
        if not all(TOKEN.fullmatch(word) for word in [method, *given]) or not "".join(given.values()).isprintable():
            raise InvalidRequest("a method or a header has a character that HTTP does not allow")
        path = f"{scope_path(scope)}/ports/{segment(port)}/{quote(target.removeprefix('/'), string.punctuation)}"
        lines = "".join(f"{name}: {value}\r\n" for name, value in given.items())
        request = Request(method.upper(), path, body=body, headers=lines)
        response = transport.begin(self._session.server, request, is_checked=False)
        return PortAnswer(response.answer.status, response.answer.headers, response.read())

    def tunnel(self, scope: str, port: int) -> sockets.Tunnel:
        """Connects to a port in the sandbox."""
        request = Request("GET", f"{scope_path(scope)}/tunnels/{segment(port)}")
        return sockets.Tunnel(sockets.upgrade(self._session.server, request))

    def events(self, scope: str | None = None, *, progress: bool = False) -> streams.Stream[Report]:
        """What happens from now on. Each event has a `type`, such as `saved` or `save_failed`."""
        request = Request("GET", "/v1/events", {"scope": scope, "progress": progress})
        return streams.follow(self._session.server, request, lambda _, event: dict(event))

    def usage(self) -> list[Usage]:
        """The tenant's, or for the operator every tenant's."""
        return [parse(Usage, usage) for usage in self._call("GET", "/v1/usage")]

    def reload(self) -> list[str]:
        """Has the server read its settings again, and gives the changed keys that need a restart."""
        return list((self._call("POST", "/v1/reload"))["needs_restart"])

    def gc(self, *, dry_run: bool = False) -> Report:
        """Removes what nothing needs."""
        return dict(self._call("POST", "/v1/gc", json={"dry_run": dry_run}))

    def verify(self, scope: str | None = None) -> Report:
        """Checks stored data."""
        return dict(self._call("POST", "/v1/verify", json={"scope": scope}))

    def doctor(self, *, try_sandbox: bool = False) -> Report:
        """Checks the engine, the store and the catalog."""
        return dict(self._call("POST" if try_sandbox else "GET", "/v1/doctor"))

    def health(self) -> Report:
        """Its `status` is `ok`, `failing` or `closing`."""
        response = transport.begin(self._session.server, Request("GET", "/healthz"), is_checked=False)
        return dict(json.loads(response.read()))

    def metrics(self) -> str:
        """The Prometheus metrics."""
        return (transport.fetch(self._session.server, Request("GET", "/metrics"))).decode()
