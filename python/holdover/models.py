"""The server's answers. Each field is as `/openapi.json` describes it."""

from base64 import b64decode
from collections.abc import Callable
from dataclasses import dataclass, fields, is_dataclass
from functools import cache, cached_property, partial
from typing import Any, Literal, TypeVar, get_args, get_origin

T = TypeVar("T")


def parse(kind: type[T], answer: dict[str, Any]) -> T:
    """Leaves out the fields that are newer than this package."""
    values = {}
    for name, key, convert in _readers(kind):  # type: ignore[arg-type]
        value = answer.get(key)
        values[name] = convert(value) if convert and value is not None else value
    return kind(**values)


@cache
def _readers(kind: Any) -> list[tuple[str, str, Callable[[Any], Any] | None]]:
    """Each field's name, its name in JSON, and what converts it."""
    return [
        (it.name, it.name.removesuffix("_bytes") if it.type is bytes else it.name, _converter(it.type))
        for it in fields(kind)
    ]


def _converter(kind: Any) -> Callable[[Any], Any] | None:
    if kind is bytes:
        return b64decode
    if isinstance(kind, type) and is_dataclass(kind):
        return partial(parse, kind)
    inner = next(filter(None, map(_converter, get_args(kind))), None)
    return (lambda items: [inner(item) for item in items]) if inner and get_origin(kind) is list else inner


@dataclass(frozen=True)
class Receipt:
    """Proof of a save. The files are durable in `snapshot`, but for those of the holds that it names."""

    snapshot: int
    changed_files: int
    bytes_written: int
    skipped: int
    forced: bool
    abandoned_holds: list[str]
    unfinished_holds: list[str]


@dataclass(frozen=True)
class Exit:
    """How a command ended."""

    exit_code: int | None
    signal: int | None
    timed_out: bool
    oom_killed: bool
    disk_killed: bool
    truncated: bool

    @property
    def success(self) -> bool:
        return self.exit_code == 0 and not self.timed_out

    @property
    def shell_status(self) -> int:
        """The status as a shell gives it: the exit code, or 128 plus the signal."""
        return _shell_status(self.exit_code, self.signal)


def _shell_status(exit_code: int | None, signal: int | None) -> int:
    return exit_code if exit_code is not None else 128 + (signal or 9)


@dataclass(frozen=True)
class Output(Exit):
    """All that a command gave."""

    stdout_bytes: bytes
    stderr_bytes: bytes

    @cached_property
    def stdout(self) -> str:
        return self.stdout_bytes.decode(errors="replace")

    @cached_property
    def stderr(self) -> str:
        return self.stderr_bytes.decode(errors="replace")


@dataclass(frozen=True)
class Turn(Output):
    """All that a whole turn gave."""

    receipt: Receipt


@dataclass(frozen=True)
class Chunk:
    """A piece of streamed output. `text` holds back a character that `data` ends in the middle of."""

    stream: Literal["stdout", "stderr"]
    data: bytes
    text: str


@dataclass(frozen=True)
class CellError:
    """What a cell raised. Holdover's own names are `TimeoutError` and `KernelDied`."""

    name: str
    value: str
    traceback: str


@dataclass(frozen=True)
class CellStatus:
    """How a cell ended."""

    execution_count: int | None
    new_kernel: bool
    timed_out: bool
    truncated: bool
    error: CellError | None


MimeBundle = dict[str, Any]
"""One value in several forms, by MIME type. Binary forms, such as `image/png`, are in base64."""


@dataclass(frozen=True)
class CellOutput(CellStatus):
    """All that a cell gave."""

    results: list[MimeBundle]
    stdout: str
    stderr: str


@dataclass(frozen=True)
class File:
    name: str
    kind: str
    size: int
    mode: str
    uid: int
    gid: int
    modified: str
    target: str | None


@dataclass(frozen=True)
class FileDetails(File):
    path: str
    owner: str
    group: str
    real_path: str | None
    real_kind: str | None
    attributes: dict[str, str]


@dataclass(frozen=True)
class Resources:
    cpus: int
    cpu_ms: int
    memory_bytes: int
    cache_bytes: int
    disk_bytes: int


@dataclass(frozen=True)
class FileEvent:
    """A change under a watched folder. `overflow` means that some were missed."""

    change: str
    path: str
    directory: bool
    filled: bool


@dataclass(frozen=True)
class Lines:
    text: str
    more: bool
    truncated: bool


@dataclass(frozen=True)
class Paths:
    paths: list[str]
    truncated: bool


@dataclass(frozen=True)
class Match:
    path: str
    line: int
    text: str


@dataclass(frozen=True)
class Matches:
    truncated: bool
    matches: list[Match]


@dataclass(frozen=True)
class ProcessInfo:
    """The state of a background process, and how its latest run ended."""

    name: str
    pid: int
    lifetime: str
    state: str
    running: bool
    restarts: int
    output_bytes: int
    exit_code: int | None
    signal: int | None
    oom_killed: bool
    disk_killed: bool

    @property
    def shell_status(self) -> int | None:
        """The status of its first process as a shell gives it, once that has ended."""
        has_ended = not self.running or self.exit_code is not None or self.signal is not None
        return _shell_status(self.exit_code, self.signal) if has_ended else None


@dataclass(frozen=True)
class ProcessOutput:
    """A stretch of a background process's standard output and error, which are merged."""

    offset: int
    next_offset: int
    data: bytes

    @property
    def text(self) -> str:
        return self.data.decode(errors="replace")


@dataclass(frozen=True)
class HoldStatus:
    label: str
    wanted: bool
    remaining_ms: int | None


@dataclass(frozen=True)
class ScopeStatus:
    scope: str
    state: str
    template: str | None
    snapshot: int | None
    stored_bytes: int
    used_at: str | None
    container: str | None
    waiting: int
    holds: list[str]
    save_error: str | None
    label: str | None


@dataclass(frozen=True)
class Snapshot:
    snapshot: int
    names: list[str]
    origin: str
    created_at: str
    image: str | None
    files: int
    bytes: int
    changed_files: int
    bytes_written: int
    label: str | None


@dataclass(frozen=True)
class TurnRecord:
    """Where one turn's time went, in microseconds."""

    label: str | None
    at: str
    wait_us: int
    start_us: int
    lease_us: int
    drain_us: int
    save_us: int
    ended: bool
    snapshot: int | None
    error: str | None


@dataclass(frozen=True)
class CommandRecord:
    """One entry of a scope's audit trail."""

    id: int
    at: str
    label: str | None
    kind: str
    command: str
    user: str | None
    duration_ms: int | None
    exit_code: int | None
    result: str | None


@dataclass(frozen=True)
class RunningProcess:
    pid: int
    parent: int
    uid: int
    state: str
    elapsed_ms: int
    cpu_ms: int
    memory_bytes: int
    command: str
    name: str | None


@dataclass(frozen=True)
class Usage:
    tenant: str
    scopes: int
    stored_bytes: int
    sandboxes: int
    max_scopes: int | None
    max_stored_bytes: int | None


@dataclass(frozen=True)
class Preview:
    id: str
    port: int
    expires_at: str


@dataclass(frozen=True)
class NewPreview(Preview):
    """The server does not keep `url`, so only this answer has it."""

    url: str


@dataclass(frozen=True)
class Change:
    change: str
    path: str
    directory: bool


@dataclass(frozen=True)
class ToolImage:
    mime_type: str
    data: str


@dataclass(frozen=True)
class ToolAnswer:
    text: str
    is_error: bool
    images: list[ToolImage] | None


@dataclass(frozen=True)
class PortAnswer:
    """What a server in a sandbox answered. The names of its headers are in lower case."""

    status: int
    headers: dict[str, str]
    body: bytes
