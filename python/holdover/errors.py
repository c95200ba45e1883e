"""One exception for each `code` of the HTTP API. `scope_busy` is `ScopeBusy`, and so on."""

import re
from typing import Any, ClassVar

from .models import Output, parse


class HoldoverError(Exception):
    """A problem that the server reported. Its text names the cause and the way out."""

    _by_code: ClassVar[dict[str, type["HoldoverError"]]] = {}

    code: str = ""
    """The stable name of this kind of problem."""
    status: int | None = None
    """The HTTP status, if it came with one."""
    result: Output | None = None
    """What the command of a one-request turn gave, if it ran and only the save failed."""

    def __init_subclass__(cls) -> None:
        cls.code = re.sub("(?<=.)(?=[A-Z])", "_", cls.__name__).lower()
        cls._by_code.setdefault(cls.code, cls)

    @staticmethod
    def from_problem(problem: dict[str, Any]) -> "HoldoverError":
        """A code that is newer than this package gives the base class."""
        error = HoldoverError._by_code.get(problem["code"], HoldoverError)(problem["detail"])
        error.code, error.status = problem["code"], problem.get("status")
        error.result = parse(Output, problem["result"]) if "result" in problem else None
        return error


class ConnectionFailed(HoldoverError, ConnectionError):
    """The server could not be reached, or its answer broke off. The request may have taken effect."""


class InvalidRequest(HoldoverError): ...


class InvalidScope(HoldoverError): ...


class InvalidPattern(HoldoverError): ...


class UnknownTemplate(HoldoverError): ...


class SourceFailed(HoldoverError): ...


class BodyTooLarge(HoldoverError): ...


class PathNotSaved(HoldoverError): ...


class IdempotencyKeyReused(HoldoverError): ...


class Unauthorized(HoldoverError): ...


class OperatorOnly(HoldoverError): ...


class PermissionDenied(HoldoverError, PermissionError): ...


class ScopeNotFound(HoldoverError): ...


class SnapshotNotFound(HoldoverError): ...


class FileNotFound(HoldoverError, FileNotFoundError): ...


class ProcessNotFound(HoldoverError): ...


class LeaseNotFound(HoldoverError): ...


class HoldNotFound(HoldoverError): ...


class CommandNotFound(HoldoverError): ...


class RouteNotFound(HoldoverError): ...


class MethodNotAllowed(HoldoverError): ...


class ScopeBusy(HoldoverError): ...


class TemplateMismatch(HoldoverError): ...


class ScopeExists(HoldoverError): ...


class FileExists(HoldoverError, FileExistsError): ...


class WrongFileKind(HoldoverError): ...


class EditMismatch(HoldoverError): ...


class ProcessExists(HoldoverError): ...


class ContainerUnusable(HoldoverError): ...


class KernelUnavailable(HoldoverError): ...


class Unsaved(HoldoverError): ...


class UnsavedElsewhere(HoldoverError): ...


class AlreadyExecuted(HoldoverError): ...


class WouldDropFiles(HoldoverError): ...


class SaveCancelled(HoldoverError): ...


class LeaseEnded(HoldoverError): ...


class SandboxLost(HoldoverError): ...


class CommandEnded(HoldoverError): ...


class QueueFull(HoldoverError): ...


class Exhausted(HoldoverError): ...


class ConnectionLost(HoldoverError): ...


class ReplicaLost(HoldoverError): ...


class PortClosed(HoldoverError): ...


class PortFailed(HoldoverError): ...


class ImageUnavailable(HoldoverError): ...


class IsolationUnavailable(HoldoverError): ...


class SetupFailed(HoldoverError): ...


class EngineFailed(HoldoverError): ...


class GuestFailed(HoldoverError): ...


class EngineUnavailable(HoldoverError): ...


class StoreFailed(HoldoverError): ...


class CatalogFailed(HoldoverError): ...


class OwnershipLost(HoldoverError): ...


class ReplicaUnreachable(HoldoverError): ...


class Closed(HoldoverError): ...


class ShutdownTimedOut(HoldoverError): ...


class Internal(HoldoverError): ...


class SnapshotCorrupt(HoldoverError): ...


class TimedOut(HoldoverError, TimeoutError): ...


class SnapshotTooLarge(HoldoverError): ...


class NoSpace(HoldoverError): ...


class QuotaExceeded(HoldoverError): ...


class PreviewNotFound(HoldoverError): ...


class NotSetUp(HoldoverError): ...


class InvalidSettings(HoldoverError): ...


class NewerFormat(HoldoverError): ...


class NotAllSaved(HoldoverError): ...
