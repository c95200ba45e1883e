"""A sandbox backend for deepagents.

    agent = create_deep_agent(model, backend=HoldoverSandbox(holdover, "user:alice"))

Its file tools run `python3` in the sandbox, so the template's image needs that.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from deepagents.backends.protocol import ExecuteResponse, FileDownloadResponse, FileUploadResponse
from deepagents.backends.sandbox import BaseSandbox
from typing_extensions import Self, Unpack

from . import AsyncHoldover, AsyncSandbox, Holdover, Lease, Output
from ._options import LeaseOptions
from .errors import HoldoverError

__all__ = ["HoldoverSandbox"]

FILE_ERRORS = {
    "file_not_found": "file_not_found",
    "permission_denied": "permission_denied",
    "wrong_file_kind": "is_directory",
    "invalid_request": "invalid_path",
}
# These concern one file too, and deepagents has no name for them.
OTHER_FILE_ERRORS = ("path_not_saved", "no_space", "file_exists")
SHELL_STATUS_OF_A_TIMEOUT = 124


class HoldoverSandbox(BaseSandbox):
    """One scope's sandbox. Each call is a whole turn, and is saved before it returns.

    In a `with` block all calls share one lease: no other caller comes between them, and what they start keeps running.
    """

    def __init__(self, holdover: Holdover | AsyncHoldover, scope: str, **options: Unpack[LeaseOptions]) -> None:
        self._holdover, self._scope, self._options = Holdover.sharing(holdover), scope, options
        self._lease: Lease | None = None

    @property
    def id(self) -> str:
        return self._scope

    def __enter__(self) -> Self:
        self._lease = self._holdover.lease(self._scope, **self._options)
        return self

    def __exit__(self, *_: object) -> None:
        lease, self._lease = self._lease, None
        if lease:
            lease.receipt()

    @contextmanager
    def _turn(self) -> Iterator[Lease]:
        if self._lease:
            yield self._lease
            return
        with self._holdover.lease(self._scope, **self._options) as lease:
            yield lease
            lease.receipt()

    def execute(self, command: str, *, timeout: int | None = None) -> ExecuteResponse:
        with self._turn() as lease:
            return _response(lease.exec(_merged(command), timeout=_limit(timeout)))

    async def aexecute(self, command: str, *, timeout: int | None = None) -> ExecuteResponse:
        """Not in a thread, as deepagents would have it, so that cancelling kills the command."""
        if self._lease:
            shared = AsyncSandbox(self._lease._session, "leases", self._lease.id, self._scope)
            return _response(await shared.exec(_merged(command), timeout=_limit(timeout)))
        async with AsyncHoldover.sharing(self._holdover).lease(self._scope, **self._options) as lease:
            output = await lease.exec(_merged(command), timeout=_limit(timeout))
            await lease.receipt()
        return _response(output)

    def upload_files(self, files: list[tuple[str, bytes]]) -> list[FileUploadResponse]:
        answers = [FileUploadResponse(path) for path, _ in files]
        with self._turn() as lease:
            for answer, (path, content) in zip(answers, files, strict=True):
                with _noting_failure(answer) as is_absolute:
                    if is_absolute:
                        # A large edit passes through /tmp, which a snapshot need not cover.
                        lease.write(path, content, ephemeral=path.startswith("/tmp/.deepagents_"))
        return answers

    def download_files(self, paths: list[str]) -> list[FileDownloadResponse]:
        answers = [FileDownloadResponse(path) for path in paths]
        with self._turn() as lease:
            for answer in answers:
                with _noting_failure(answer) as is_absolute:
                    answer.content = lease.read(answer.path) if is_absolute else None
        return answers


def _merged(command: str) -> str:
    # On the same line, so that the shell's messages have the command's own line numbers.
    return f"exec 2>&1; {command}"


def _limit(timeout: int | None) -> float | None:
    return float("inf") if timeout == 0 else timeout


def _response(output: Output) -> ExecuteResponse:
    text = output.stdout + output.stderr
    if output.timed_out:
        return ExecuteResponse(f"{text}\n[the command timed out]", SHELL_STATUS_OF_A_TIMEOUT, output.truncated)
    return ExecuteResponse(text, output.shell_status, output.truncated)


@contextmanager
def _noting_failure(answer: FileUploadResponse | FileDownloadResponse) -> Iterator[bool]:
    """One file's failure goes in its answer, and the others are still tried."""
    is_absolute = answer.path.startswith("/")
    answer.error = None if is_absolute else "invalid_path"
    try:
        yield is_absolute
    except HoldoverError as error:
        if error.code not in (*FILE_ERRORS, *OTHER_FILE_ERRORS):
            raise
        answer.error = FILE_ERRORS.get(error.code, str(error))
