"""The SDK's session, on a lease."""

import asyncio
import io
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, cast

from agents.sandbox import errors as sdk
from agents.sandbox.manifest import Manifest
from agents.sandbox.session import BaseSandboxSession, SandboxSessionState
from agents.sandbox.session.pty_types import (
    PtyExecUpdate,
    allocate_pty_process_id,
    clamp_pty_yield_time_ms,
    resolve_pty_write_yield_time_ms,
    truncate_text_by_tokens,
)
from agents.sandbox.types import ExecResult, User

from .. import AsyncLease, AsyncProcess, AsyncSandbox, errors
from ._turns import Turn, Turns

Account = str | User | None


class HoldoverSandboxSessionState(SandboxSessionState):
    type: Literal["holdover"] = "holdover"
    scope: str
    template: str | None = None


@dataclass
class _Interactive:
    process: AsyncProcess
    has_terminal: bool
    offset: int = 0


def _name(user: Account) -> str | None:
    return user.name if isinstance(user, User) else user


@contextmanager
def _failing_as(
    kind: type[sdk.WorkspaceArchiveReadError | sdk.WorkspaceArchiveWriteError], path: Path
) -> Iterator[None]:
    try:
        yield
    except errors.HoldoverError as error:
        if kind is sdk.WorkspaceArchiveReadError and isinstance(error, errors.FileNotFound):
            raise sdk.WorkspaceReadNotFoundError(path=path, cause=error) from error
        raise kind(path=path, context={"code": error.code, "detail": str(error)}, cause=error) from error


class HoldoverSandboxSession(BaseSandboxSession):
    """Has its scope's lease from its first use until `shutdown`."""

    state: HoldoverSandboxSessionState

    def __init__(self, turns: Turns, state: HoldoverSandboxSessionState, is_resumed: bool) -> None:
        self.state, self._turns, self._is_resumed = state, turns, is_resumed
        self._turn: Turn | None = None
        self._sandbox: AsyncSandbox | None = None
        self._joining = asyncio.Lock()
        self._interactive: dict[int, _Interactive] = {}
        self._is_started = self._has_files = False

    async def lease(self) -> AsyncLease:
        """The lease, for what the SDK has no call for, such as `run_code`."""
        async with self._joining:
            if not (self._turn and self._turn.lease):
                self._turn, lease = await self._turns.join(self, self.state.scope, self.state.template)
                self._has_files = lease.snapshot is not None or lease.unsaved or len(self._turn.members) > 1
                return lease
            return self._turn.lease

    async def _through(self) -> AsyncSandbox:
        return self._sandbox or await self.lease()

    async def _ensure_backend_started(self) -> None:
        lease, manifest = await self.lease(), self.state.manifest
        await lease.mkdir(manifest.root)
        users = [*manifest.users, *(user for group in manifest.groups for user in group.users)]
        has_accounts = bool(users) and (await lease.exec(["id", "--", users[0].name])).success
        self._set_start_state_preserved(self._has_files and self._is_resumed, system=has_accounts)

    async def _manifest_for_application(self) -> Manifest:
        """A scope keeps its own files, and gets only the entries that it lacks."""
        manifest, sandbox = self.state.manifest, await self._through()
        if self._is_started or not self._has_files:
            return manifest
        lacking = dict(manifest.entries)
        for path, entry in manifest.entries.items():
            with suppress(errors.FileNotFound):
                if not entry.ephemeral:
                    await sandbox.stat(Path(manifest.root, path))
                    del lacking[path]
        return manifest.model_copy(update={"entries": lacking})

    async def _start_workspace(self) -> None:
        if self._has_files and not self._is_resumed:
            # An archive must not replace files that are newer.
            await self._apply_manifest(provision_accounts=self.should_provision_manifest_accounts_on_resume())
        else:
            await super()._start_workspace()

    async def _can_skip_snapshot_restore_on_resume(self, *, is_running: bool) -> bool:
        return self._has_files

    def _should_compute_snapshot_fingerprint_on_persist(self) -> bool:
        return False

    async def _after_start(self) -> None:
        self._is_started = self._is_resumed = True

    async def _after_start_failed(self) -> None:
        await self._shutdown_backend()

    async def running(self) -> bool:
        return self._is_started

    async def _persist_snapshot(self) -> None:
        if self._turn:
            await (await self._through()).checkpoint()
        await super()._persist_snapshot()

    def wind_down(self) -> None:
        if self._turn:
            self._turns.wind_down(self, self._turn)

    async def _shutdown_backend(self) -> None:
        turn, self._turn, self._is_started = self._turn, None, False
        if turn:
            await self._turns.leave(self, turn)

    async def _launch(self, user: Account) -> dict[str, Any]:
        root = self.state.manifest.root if self._is_started else None
        return {"cwd": root, "env": await self.state.manifest.environment.resolve(), "user": _name(user)}

    async def exec(
        self, *command: str | Path, timeout: float | None = None, shell: bool | list[str] = True, user: Account = None
    ) -> ExecResult:
        # The SDK would go through sudo, which a sandbox does not allow.
        argv = self._prepare_exec_command(*command, shell=shell, user=None)
        try:
            output = await (await self._through()).exec(argv, timeout=timeout, **await self._launch(user))
        except errors.HoldoverError as error:
            raise sdk.ExecTransportError(command=argv, message=str(error), cause=error) from error
        if output.timed_out:
            raise sdk.ExecTimeoutError(command=argv, timeout_s=timeout)
        notice = b"\n[output truncated]\n" if output.truncated else b""
        return ExecResult(
            stdout=output.stdout_bytes, stderr=output.stderr_bytes + notice, exit_code=output.shell_status
        )

    async def _exec_internal(self, *command: str | Path, timeout: float | None = None) -> ExecResult:
        return await self.exec(*command, timeout=timeout, shell=False)

    async def _exec_checked_nonzero(self, *command: str | Path) -> ExecResult:
        needs_root = command[0] in ("groupadd", "useradd", "usermod")
        result = await self.exec(*command, shell=False, user="root" if needs_root else None)
        if not result.ok():
            raise sdk.ExecNonZeroError(result, command=command)
        return result

    async def _validate_path_access(self, path: Path | str, *, for_write: bool = False) -> Path:
        return await self._validate_remote_path_access(path, for_write=for_write)

    async def read(self, path: Path, *, user: Account = None) -> io.IOBase:
        path = await self._validate_path_access(path)
        with _failing_as(sdk.WorkspaceArchiveReadError, path):
            return io.BytesIO(await (await self._through()).read(path, user=_name(user)))

    async def _read_bounded(self, path: Path, *, max_bytes: int) -> bytes:
        return await (await self._through()).read(await self._validate_path_access(path), length=max_bytes)

    async def write(self, path: Path, data: io.IOBase, *, user: Account = None) -> None:
        path = await self._validate_path_access(path, for_write=True)
        with _failing_as(sdk.WorkspaceArchiveWriteError, path):
            await (await self._through()).write(path, data, user=_name(user))

    async def persist_workspace(self) -> io.IOBase:
        root, skipped = Path(self.state.manifest.root), self._persist_workspace_skip_relpaths()
        argv = ["tar", "-c", "--no-wildcards", *(f"--exclude=./{path}" for path in skipped), "-C", str(root), "."]
        sandbox, archive = await self._through(), tempfile.TemporaryFile()  # noqa: SIM115
        with _failing_as(sdk.WorkspaceArchiveReadError, root):
            if not skipped:
                async for chunk in sandbox.get_tar(root):
                    archive.write(chunk)
            else:
                async for event in sandbox.stream(argv):
                    if getattr(event, "stream", None) == "stdout":
                        archive.write(cast(Any, event).data)
                    elif not getattr(event, "success", True):
                        raise sdk.WorkspaceArchiveReadError(path=root, context={"exit": repr(event)})
        archive.seek(0)
        return cast(io.IOBase, archive)

    async def hydrate_workspace(self, data: io.IOBase) -> None:
        root = Path(self.state.manifest.root)
        with _failing_as(sdk.WorkspaceArchiveWriteError, root):
            await (await self._through()).put_tar(root, data)

    def supports_pty(self) -> bool:
        return True

    async def pty_exec_start(
        self,
        *command: str | Path,
        timeout: float | None = None,
        shell: bool | list[str] = True,
        user: Account = None,
        tty: bool = False,
        yield_time_s: float | None = None,
        max_output_tokens: int | None = None,
    ) -> PtyExecUpdate:
        argv = self._prepare_exec_command(*command, shell=shell, user=None)
        number = allocate_pty_process_id(set(self._interactive))
        name, options = f"agent-{self.state.session_id.hex[:8]}-{number}", await self._launch(user)
        try:
            process = await (await self._through()).start_process(
                name, argv, terminal=(80, 24) if tty else None, **options
            )
        except errors.HoldoverError as error:
            raise sdk.ExecTransportError(command=argv, message=str(error), cause=error) from error
        self._interactive[number] = _Interactive(process, tty)
        if not tty:
            # It may have ended already.
            with suppress(errors.InvalidRequest):
                await process.write(close=True)
        wait_ms = clamp_pty_yield_time_ms(10_000 if yield_time_s is None else int(yield_time_s * 1000))
        return await self._collect(number, wait_ms, max_output_tokens)

    async def pty_write_stdin(
        self, *, session_id: int, chars: str, yield_time_s: float | None = None, max_output_tokens: int | None = None
    ) -> PtyExecUpdate:
        entry = self._resolve_pty_session_entry(pty_processes=self._interactive, session_id=session_id)
        if chars and not entry.has_terminal:
            # The SDK goes by these words.
            raise RuntimeError("stdin is not available for this process")
        if chars:
            # If it has ended, the answer says so.
            with suppress(errors.InvalidRequest):
                await entry.process.write(chars)
        asked_ms = 250 if yield_time_s is None else int(yield_time_s * 1000)
        wait_ms = resolve_pty_write_yield_time_ms(yield_time_ms=asked_ms, input_empty=not chars)
        return await self._collect(session_id, wait_ms, max_output_tokens)

    async def _collect(self, number: int, wait_ms: int, max_tokens: int | None) -> PtyExecUpdate:
        entry = self._interactive[number]
        status = (await entry.process.wait(wait_ms / 1000)).shell_status
        output = await entry.process.output(entry.offset)
        missed, entry.offset = output.offset - entry.offset, output.next_offset
        text, tokens = truncate_text_by_tokens(
            f"[{missed} bytes are left out]\n" * bool(missed) + output.text, max_tokens
        )
        if status is not None:
            del self._interactive[number]
        return PtyExecUpdate(number if status is None else None, text.encode(), status, tokens)

    async def pty_terminate_all(self) -> None:
        while self._interactive:
            # The release kills it in any case.
            with suppress(errors.LeaseEnded, errors.ProcessNotFound):
                await self._interactive.popitem()[1].process.signal(9)
