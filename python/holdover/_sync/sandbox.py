# Generated from _async/sandbox.py. Edit that.
"""The calls that a lease or a hold can make."""

import builtins
import json
import os
from collections.abc import Mapping
from typing import Any, Literal

from typing_extensions import Unpack

from .._options import CellOptions, Command, ExecOptions, LaunchOptions, encode, launch
from .._request import Path, Request, segment
from .._session import Session
from ..models import (
    CellOutput,
    CellStatus,
    Chunk,
    File,
    FileDetails,
    FileEvent,
    Lines,
    Matches,
    MimeBundle,
    Output,
    Paths,
    ProcessInfo,
    Receipt,
    Resources,
    parse,
)
from . import runtime, streams, transport
from .processes import Process


class Sandbox:
    """A scope's sandbox, as one lease or hold sees it. Paths are absolute, or relative to `/workspace`.

    A change to a path that no snapshot covers is refused, unless it is `ephemeral`.
    """

    def __init__(self, session: Session, kind: str, id: str, scope: str) -> None:
        self._session, self._server, self._path = session, session.server, f"/v1/{kind}/{segment(id)}"
        self.id, self.scope = id, scope

    def __repr__(self) -> str:
        return f"<{type(self).__name__} on {self.scope!r}>"

    def _call(self, method: str, route: str, query: dict[str, Any] | None = None, **more: Any) -> Any:
        return transport.call(self._server, Request(method, f"{self._path}/{route}", query, **more))

    def _call_once(self, route: str, body: dict[str, Any]) -> Any:
        request = Request("POST", f"{self._path}/{route}", json=body)
        return transport.call(self._server, self._session.keyed(request, self._path))

    def exec(self, command: Command, **options: Unpack[ExecOptions]) -> Output:
        """Runs a command and gathers its output. A status other than 0 is no error. Cancelling kills it."""
        return parse(Output, self._call_once("exec", launch(command, options, encoding="base64")))

    def stream(
        self, command: Command, *, stdin_open: bool = False, **options: Unpack[ExecOptions]
    ) -> streams.Execution:
        """Starts a command whose output is streamed. It runs no faster than you read."""
        body = launch(command, options, encoding="base64", stdin_open=stdin_open)
        return streams.execute(self._server, Request("POST", f"{self._path}/exec", json=body))

    def run_code(self, code: str, **options: Unpack[CellOptions]) -> CellOutput:
        """Runs a notebook cell. An exception in the cell is in the answer's `error`. Cancelling interrupts it."""
        return parse(CellOutput, self._call_once("code", {"code": code, **encode(options)}))

    def stream_code(self, code: str, **options: Unpack[CellOptions]) -> streams.Stream[Chunk | MimeBundle | CellStatus]:
        """Starts a cell. It gives each `Chunk` of text and each result as they come, and then its `CellStatus`."""

        def convert(name: Any, data: Any) -> Chunk | MimeBundle | CellStatus | None:
            if name in ("stdout", "stderr"):
                return Chunk(name, data["data"].encode(), data["data"])
            return parse(CellStatus, data) if name == "end" else data if name == "result" else None

        request = Request("POST", f"{self._path}/code", json={"code": code, **encode(options)})
        return streams.follow(self._server, request, convert)

    def checkpoint(self) -> Receipt:
        """Saves the files now, and goes on."""
        return parse(Receipt, self._call("POST", "checkpoint", is_repeatable=True))

    def resources(self) -> Resources:
        """What the sandbox uses now."""
        return parse(Resources, self._call("GET", "resources"))

    def read(self, path: Path, *, offset: int = 0, length: int | None = None, user: str | None = None) -> bytes:
        query = {"path": path, "offset": offset or None, "length": length, "user": user}
        return transport.fetch(self._server, Request("GET", f"{self._path}/files", query))

    def read_text(self, path: Path, *, encoding: str = "utf-8") -> str:
        return (self.read(path)).decode(encoding)

    def read_lines(self, path: Path, first: int = 1, count: int = 2000) -> Lines:
        return parse(Lines, self._call("GET", "files/lines", {"path": path, "first": first, "count": count}))

    def open(self, path: Path, *, offset: int = 0, length: int | None = None) -> streams.Stream[bytes]:
        """A file of any size, in pieces."""
        query = {"path": path, "offset": offset, "length": length}
        return streams.download(self._server, Request("GET", f"{self._path}/files", query))

    def write(
        self,
        path: Path,
        content: runtime.Content,
        *,
        append: bool = False,
        mode: int | None = None,
        attributes: Mapping[str, str] | None = None,
        user: str | None = None,
        ephemeral: bool = False,
    ) -> None:
        """Writes a file atomically, and makes its folders. An open file or an iterator is streamed.

        `attributes` replace its extended attributes under `user.`.
        """
        octal = None if mode is None else f"{mode:o}"
        query = {"path": path, "append": append or None, "mode": octal, "user": user, "ephemeral": ephemeral or None}
        query["attributes"] = None if attributes is None else json.dumps(dict(attributes))
        self._call("PUT", "files", query, body=content, is_repeatable=not append)

    def append(self, path: Path, content: runtime.Content) -> None:
        self.write(path, content, append=True)

    def edit(self, path: Path, old: str, new: str, *, ephemeral: bool = False) -> None:
        """Replaces text that the file has exactly once."""
        body = {"path": os.fspath(path), "old": old, "new": new, "ephemeral": ephemeral}
        self._call("POST", "files/edit", json=body)

    def stat(self, path: Path) -> File:
        """Describes a path, without following a final symlink."""
        return parse(File, self._call("GET", "files/stat", {"path": path}))

    def describe(self, path: Path = "", *, depth: int = 0) -> builtins.list[FileDetails]:
        """A path in full, or with a `depth` what is in that folder, down to that many levels."""
        files = self._call("GET", "files/describe", {"path": path, "depth": depth})
        return [parse(FileDetails, file) for file in files]

    def list(self, path: Path = "") -> builtins.list[File]:
        return [parse(File, file) for file in self._call("GET", "files/list", {"path": path})]

    def mkdir(self, path: Path, *, ephemeral: bool = False) -> None:
        """Makes a folder and its parents."""
        self._call("POST", "files/mkdir", {"path": path, "ephemeral": ephemeral}, is_repeatable=True)

    def rename(self, source: Path, target: Path, *, ephemeral: bool = False) -> None:
        body = {"from": os.fspath(source), "to": os.fspath(target), "ephemeral": ephemeral}
        self._call("POST", "files/rename", json=body)

    def remove(self, path: Path, *, recursive: bool = False, ephemeral: bool = False) -> None:
        self._call("DELETE", "files", {"path": path, "recursive": recursive, "ephemeral": ephemeral})

    def glob(self, pattern: str, *, limit: int | None = None) -> Paths:
        return parse(Paths, self._call("GET", "files/glob", {"pattern": pattern, "limit": limit}))

    def search(
        self,
        pattern: str,
        path: Path = "",
        *,
        glob: str | None = None,
        literal: bool = False,
        ignore_case: bool = False,
        limit: int | None = None,
    ) -> Matches:
        """Finds the lines that match a regular expression."""
        body = {"pattern": pattern, "path": os.fspath(path), "glob": glob, "limit": limit}
        body |= {"literal": literal, "ignore_case": ignore_case}
        return parse(Matches, self._call("POST", "files/search", json=body, is_repeatable=True))

    def watch(self, path: Path = "", *, recursive: bool = True) -> streams.Stream[FileEvent]:
        """The changes under a folder, from now until the lease ends."""
        request = Request("GET", f"{self._path}/files/watch", {"path": path, "recursive": recursive})
        return streams.follow(self._server, request, lambda _, data: parse(FileEvent, data))

    def get_tar(self, path: Path = "", *, skip_unreadable: bool = False) -> streams.Stream[bytes]:
        """A folder as a tar, in pieces."""
        query = {"path": path, "skip_unreadable": skip_unreadable}
        return streams.download(self._server, Request("GET", f"{self._path}/tar", query))

    def put_tar(self, path: Path, tar: runtime.Content, *, ephemeral: bool = False) -> None:
        """Unpacks a tar into a folder, as `tar -x` does."""
        self._call("PUT", "tar", {"path": path, "ephemeral": ephemeral}, body=tar, is_repeatable=True)

    def start_process(
        self,
        name: str,
        command: Command,
        *,
        lifetime: Literal["lease", "workspace"] = "lease",
        terminal: tuple[int, int] | None = None,
        **options: Unpack[LaunchOptions],
    ) -> Process:
        """Starts a command in the background. `workspace` makes it a service, and `terminal` is (columns, rows)."""
        size = {"columns": terminal[0], "rows": terminal[1]} if terminal else None
        self._call("POST", "processes", json=launch(command, options, name=name, lifetime=lifetime, terminal=size))
        return self.process(name)

    def process(self, name: str) -> Process:
        return Process(self, self._server, f"{self._path}/processes/{segment(name)}", name)

    def processes(self) -> builtins.list[ProcessInfo]:
        return [parse(ProcessInfo, process) for process in self._call("GET", "processes")]
