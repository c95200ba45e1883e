# Generated from _async/scopes.py. Edit that.
"""The calls on scopes and their history, which need no lease."""

from collections.abc import Sequence
from typing import Any

from .._options import encode
from .._request import Path, Request, Seconds, segment
from .._session import Session
from ..models import (
    Change,
    CommandRecord,
    File,
    NewPreview,
    Preview,
    RunningProcess,
    ScopeStatus,
    Snapshot,
    TurnRecord,
    parse,
)
from . import runtime, streams, transport

PAGE = 1000

Which = int | str
"""A snapshot's number, its name, or `latest`."""


def scope_path(scope: str) -> str:
    return f"/v1/scopes/{segment(scope)}"


class Scopes:
    _session: Session

    def _call(self, method: str, path: str, query: dict[str, Any] | None = None, **more: Any) -> Any:
        return transport.call(self._session.server, Request(method, path, query, **more))

    def scopes(self) -> list[ScopeStatus]:
        """Every scope, in order of name."""
        found: list[ScopeStatus] = []
        while True:
            page = self._call("GET", "/v1/scopes", {"after": found[-1].scope if found else None, "limit": PAGE})
            found += [parse(ScopeStatus, status) for status in page]
            if len(page) < PAGE:
                return found

    def status(self, scope: str) -> ScopeStatus:
        return parse(ScopeStatus, self._call("GET", scope_path(scope)))

    def delete(self, scope: str) -> None:
        """Waits for the scope's turn, and deletes its container and all its data."""
        self._call("DELETE", scope_path(scope))

    def release(self, scope: str) -> bool:
        """Ends somebody's stuck lease, and says whether there was one."""
        return bool((self._call("POST", f"{scope_path(scope)}/release"))["released"])

    def stop(self, scope: str) -> None:
        """Saves the scope, and removes its container."""
        self._call("POST", f"{scope_path(scope)}/stop", is_repeatable=True)

    def discard(self, scope: str) -> None:
        """Removes the scope's container without saving it."""
        self._call("POST", f"{scope_path(scope)}/discard")

    def set_template(self, scope: str, template: str) -> ScopeStatus:
        answer = self._call("PUT", f"{scope_path(scope)}/template", json={"template": template})
        return parse(ScopeStatus, answer)

    def upgrade(self, scope: str, *, drop_changes: bool = False, if_outdated: bool = False) -> Snapshot:
        """Moves the scope to its template's image. `drop_changes` lets that drop files outside the workspace."""
        body = {"drop_changes": drop_changes, "if_outdated": if_outdated}
        return parse(Snapshot, self._call("POST", f"{scope_path(scope)}/upgrade", json=body))

    def processes(self, scope: str) -> list[RunningProcess]:
        """Every process in the scope's sandbox, whoever has its lease."""
        return [parse(RunningProcess, row) for row in self._call("GET", f"{scope_path(scope)}/processes")]

    def turns(self, scope: str) -> list[TurnRecord]:
        """Where the time of the latest turns went, newest first."""
        return [parse(TurnRecord, turn) for turn in self._call("GET", f"{scope_path(scope)}/turns")]

    def commands(self, scope: str, *, before: int | None = None, limit: int = PAGE) -> list[CommandRecord]:
        """A page of the audit trail, newest first. `before` is an entry's `id`."""
        page = self._call("GET", f"{scope_path(scope)}/commands", {"before": before, "limit": limit})
        return [parse(CommandRecord, entry) for entry in page]

    def preview(self, scope: str, port: int, *, ttl: Seconds | None = None) -> NewPreview:
        """Makes a link to a port in the sandbox, which needs no token. It works for a day, or for `ttl`."""
        body = encode({"port": port, "ttl": ttl})
        return parse(NewPreview, self._call("POST", f"{scope_path(scope)}/previews", json=body))

    def previews(self, scope: str) -> list[Preview]:
        return [parse(Preview, preview) for preview in self._call("GET", f"{scope_path(scope)}/previews")]

    def revoke_preview(self, scope: str, preview_id: str) -> None:
        self._call("DELETE", f"{scope_path(scope)}/previews/{segment(preview_id)}")

    def snapshots(self, scope: str) -> list[Snapshot]:
        """Newest first."""
        return [parse(Snapshot, snapshot) for snapshot in self._call("GET", f"{scope_path(scope)}/snapshots")]

    def _saved(self, scope: str, snapshot: Which, route: str, path: Path) -> Request:
        return Request("GET", f"{scope_path(scope)}/snapshots/{segment(snapshot)}/{route}", {"path": path})

    def read(self, scope: str, path: Path, *, snapshot: Which = "latest") -> bytes:
        """A saved file."""
        return transport.fetch(self._session.server, self._saved(scope, snapshot, "files", path))

    def open(self, scope: str, path: Path, *, snapshot: Which = "latest") -> streams.Stream[bytes]:
        """A saved file of any size, in pieces."""
        return streams.download(self._session.server, self._saved(scope, snapshot, "files", path))

    def list_files(self, scope: str, path: Path = "", *, snapshot: Which = "latest") -> list[File]:
        files = transport.call(self._session.server, self._saved(scope, snapshot, "files/list", path))
        return [parse(File, file) for file in files]

    def export_tar(self, scope: str, path: Path = "", *, snapshot: Which = "latest") -> streams.Stream[bytes]:
        """A saved folder as a tar, in pieces."""
        return streams.download(self._session.server, self._saved(scope, snapshot, "tar", path))

    def import_tar(self, scope: str, tar: runtime.Content, *, template: str | None = None) -> Snapshot:
        """Replaces the workspace with a tar, as a new snapshot."""
        return parse(Snapshot, self._call("POST", f"{scope_path(scope)}/import", {"template": template}, body=tar))

    def diff(
        self,
        scope: str,
        old: Which | None = None,
        new: Which | None = None,
        *,
        folder: Path | None = None,
        include: Sequence[str] = (),
        exclude: Sequence[str] = (),
    ) -> list[Change]:
        """What differs between two snapshots. By default, what the latest one changed."""
        query = {"from": old, "to": new, "folder": folder, "include": include, "exclude": exclude}
        return [parse(Change, change) for change in self._call("GET", f"{scope_path(scope)}/diff", query)]

    def patch(
        self,
        scope: str,
        old: Which | None = None,
        new: Which | None = None,
        *,
        folder: Path | None = None,
        include: Sequence[str] = (),
        exclude: Sequence[str] = (),
    ) -> bytes:
        """The same, as a patch for `git apply`."""
        query = {"from": old, "to": new, "folder": folder, "include": include, "exclude": exclude}
        return transport.fetch(self._session.server, Request("GET", f"{scope_path(scope)}/patch", query))

    def name_snapshot(self, scope: str, name: str, snapshot: Which = "latest") -> int:
        """Names a snapshot, which keeps it, and gives its number."""
        answer = self._call("PUT", f"{scope_path(scope)}/names/{segment(name)}", json={"snapshot": snapshot})
        return int(answer["snapshot"])

    def remove_name(self, scope: str, name: str) -> None:
        self._call("DELETE", f"{scope_path(scope)}/names/{segment(name)}")

    def rollback(self, scope: str, snapshot: Which) -> Snapshot:
        """Makes an old snapshot current, as a new one."""
        return parse(Snapshot, self._call("POST", f"{scope_path(scope)}/rollback", json={"snapshot": snapshot}))

    def fork(self, scope: str, to: str, *, snapshot: Which = "latest") -> Snapshot:
        """Makes the new scope `to` out of a snapshot, without copying it."""
        answer = self._call("POST", f"{scope_path(scope)}/fork", json={"to": to, "snapshot": snapshot})
        return parse(Snapshot, answer)
