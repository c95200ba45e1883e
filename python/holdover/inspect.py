"""The Inspect sandbox provider `holdover`.

    Task(dataset, solver, sandbox="holdover")       # or ("holdover", "TEMPLATE")

Each sample gets a new scope, which is deleted after it.
"""

import asyncio
import functools
import shlex
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Literal, overload

from inspect_ai.util import (
    ExecResult,
    OutputLimitExceededError,
    SandboxEnvironment,
    SandboxEnvironmentConfigType,
    SandboxEnvironmentLimits,
    SandboxTimeoutError,
    SandboxUnavailableError,
    SandboxUserUnsupportedError,
    sandboxenv,
)

from . import AsyncExecution, AsyncHoldover, AsyncLease, Chunk, Exit, errors

__all__ = ["HoldoverSandboxEnvironment"]

PREFIX = "inspect:"
# A command of more characters may be past the server's limit in bytes, and goes in a file.
LONG_COMMAND = 200_000
# Samples queue for room behind others, for as long as those take.
A_DAY = 86_400


@functools.cache
def _holdover() -> AsyncHoldover:
    return AsyncHoldover()


@contextmanager
def _as_inspect_expects(path: str = "") -> Iterator[None]:
    try:
        yield
    except errors.WrongFileKind as error:
        raise IsADirectoryError(f"{path} is a directory, or is otherwise no file: {error}") from error
    except errors.InvalidRequest as error:
        if str(error).startswith(("the sandbox has no user", "the sandbox has no group")):
            raise SandboxUserUnsupportedError(str(error)) from error
        raise
    except (errors.LeaseEnded, errors.SandboxLost, errors.ConnectionFailed) as error:
        raise SandboxUnavailableError(str(error)) from error


@sandboxenv(name="holdover")
class HoldoverSandboxEnvironment(SandboxEnvironment):
    def __init__(self, lease: AsyncLease) -> None:
        super().__init__()
        self.lease = lease

    @classmethod
    def default_concurrency(cls) -> int:
        return 32

    @classmethod
    async def sample_init(
        cls, task_name: str, config: SandboxEnvironmentConfigType | None, metadata: dict[str, str]
    ) -> dict[str, SandboxEnvironment]:
        if not isinstance(config, str | None):
            raise TypeError("the configuration of the sandbox `holdover` is the name of a template")
        scope = f"{PREFIX}{uuid.uuid4().hex}"
        return {"default": cls(await _holdover().lease(scope, template=config, wait=A_DAY))}

    @classmethod
    async def sample_cleanup(
        cls,
        task_name: str,
        config: SandboxEnvironmentConfigType | None,
        environments: dict[str, SandboxEnvironment],
        interrupted: bool,
    ) -> None:
        for environment in environments.values():
            lease = environment.as_type(cls).lease
            # One that has ended is deleted all the same.
            with suppress(errors.LeaseEnded, errors.SandboxLost):
                await lease.discard()
            with suppress(errors.ScopeNotFound):
                await _holdover().delete(lease.scope)

    @classmethod
    async def cli_cleanup(cls, id: str | None) -> None:
        for status in await _holdover().scopes():
            if status.scope.startswith(PREFIX) and id in (None, status.scope):
                await _holdover().delete(status.scope)

    async def exec(
        self,
        cmd: list[str],
        input: str | bytes | None = None,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        user: str | None = None,
        timeout: int | None = None,
        timeout_retry: bool = True,
        concurrency: bool = True,
    ) -> ExecResult[str]:
        with _as_inspect_expects():
            argv = await self._shortened(cmd, user)
            limit = timeout or float("inf")
            started = self.lease.stream(argv, cwd=cwd, env=env, user=user, timeout=limit, stdin_open=bool(input))
            async with started as execution:
                feeding = asyncio.create_task(_feed(execution, input))
                try:
                    status, stdout, stderr = await _gather(execution, feeding)
                finally:
                    feeding.cancel()
        if status.timed_out:
            raise SandboxTimeoutError(f"the command timed out after {timeout} s", stdout + stderr, reason="command")
        if status.exit_code == 126 and stderr.startswith(f"{cmd[0]}: Permission denied"):
            raise PermissionError(stderr.strip())
        return ExecResult(status.success, status.shell_status, stdout, stderr)

    async def _shortened(self, argv: list[str], user: str | None) -> list[str]:
        if sum(map(len, argv)) < LONG_COMMAND:
            return argv
        script = f"/dev/shm/inspect-{uuid.uuid4().hex}"
        text = f"/bin/rm {script}; exec {shlex.join(argv)}"
        await self.lease.write(script, text, mode=0o600, user=user, ephemeral=True)
        return ["/bin/sh", script]

    async def write_file(self, file: str, contents: str | bytes, *, user: str | None = None) -> None:
        with _as_inspect_expects(file):
            # No sample outlives its container, so any path will do.
            await self.lease.write(file, contents, user=user, ephemeral=True)

    @overload
    async def read_file(self, file: str, text: Literal[True] = True, *, user: str | None = None) -> str: ...

    @overload
    async def read_file(self, file: str, text: Literal[False], *, user: str | None = None) -> bytes: ...

    async def read_file(self, file: str, text: bool = True, *, user: str | None = None) -> str | bytes:
        limit = SandboxEnvironmentLimits.MAX_READ_FILE_SIZE
        with _as_inspect_expects(file):
            content = await self.lease.read(file, length=limit + 1, user=user)
        if len(content) > limit:
            raise OutputLimitExceededError(SandboxEnvironmentLimits.MAX_READ_FILE_SIZE_STR, None)
        return content.decode() if text else content


async def _feed(execution: AsyncExecution, input: str | bytes | None) -> None:
    try:
        if input:
            # A command need not read all of its input.
            with suppress(errors.CommandEnded):
                await execution.write(input, close=True)
    except Exception:
        # The command would wait for the rest for ever.
        await execution.close()
        raise


async def _gather(execution: AsyncExecution, feeding: asyncio.Task[None]) -> tuple[Exit, str, str]:
    """Keeps the end of each output, as Inspect's own providers do."""
    outputs, limit = {"stdout": bytearray(), "stderr": bytearray()}, SandboxEnvironmentLimits.MAX_EXEC_OUTPUT_SIZE
    try:
        async for event in execution:
            if isinstance(event, Chunk):
                outputs[event.stream] += event.data
                del outputs[event.stream][:-limit]
            elif isinstance(event, Exit):
                status = event
    except errors.ConnectionFailed:
        if feeding.done():
            feeding.result()
        raise
    return status, outputs["stdout"].decode(errors="replace"), outputs["stderr"].decode(errors="replace")
