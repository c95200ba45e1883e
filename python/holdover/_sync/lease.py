# Generated from _async/lease.py. Edit that.
"""Leases, and the holds that outlast them."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, TypeVar

from typing_extensions import Self

from .._request import Request, Seconds, millis
from .._server import log
from .._session import Session
from ..errors import HoldoverError, LeaseEnded
from ..models import HoldStatus, Receipt, parse
from . import runtime, transport
from .sandbox import Sandbox

T = TypeVar("T")


class Holder(Sandbox):
    """A lease or a hold, through which further holds are taken."""

    def _take(self, route: str, body: dict[str, Any]) -> "Hold":
        answer = self._call_once(route, body)
        return Hold(self._session, answer["id"], self.scope, body["label"])

    def hold(self, label: str) -> "Hold":
        """Keeps the sandbox writable after the release, until the hold is done or `max_defer` has passed."""
        return self._take("holds", {"label": label})

    def child(self, label: str, *, env: Mapping[str, str] | None = None) -> "Hold":
        """A hold for a subagent. It gets none of the lease's variables, and its processes end with it."""
        return self._take("children", {"label": label, "env": dict(env or {})})

    def spawn(self, label: str, work: Callable[["Hold"], T]) -> runtime.Task[T]:
        """Runs `work` in the background, under a hold. The save, the next lease and closing all wait for it."""
        hold = self.hold(label)

        def run() -> T:
            try:
                with hold:
                    return work(hold)
            except Exception:
                log.exception("the task %r failed, and its receipt names it as unfinished", label)
                raise

        task, session, path = runtime.start(self._session, run), self._session, hold._path
        # A task that is cancelled before its first step runs none of the above.
        task.add_done_callback(lambda _: session.abandon(path))
        return task

    def _end(self, request: Request) -> Any:
        """If this is cancelled or fails, the session's thread ends the handle instead."""
        try:
            answer = transport.call(self._server, request)
        except BaseException:
            self._session.abandon(self._path)
            raise
        self._session.leases.pop(self._path, None)
        self._session.holds.pop(self._path, None)
        return answer


class Lease(Holder):
    """One turn with a scope's sandbox. It is renewed until it is released, as it is at the end of a `with` block."""

    def __init__(self, session: Session, answer: dict[str, Any]) -> None:
        super().__init__(session, "leases", answer["id"], answer["scope"])
        self.start: Literal["new", "warm", "restored"] = answer["start"]
        self.snapshot: int | None = answer.get("snapshot")
        """The snapshot that it began from, if the scope had one."""
        self.unsaved: bool = answer["unsaved"]
        """Whether the sandbox has changes that an earlier release could not save."""
        self.took_over: bool = answer["took_over"]
        self._receipt: Receipt | None = None
        session.add_lease(self, self._path, answer["ttl_ms"])

    def renew(self) -> None:
        """Raises `LeaseEnded` if it has. Renewing happens without this call too."""
        self._call("POST", "renew", is_repeatable=True)

    def pause(self) -> Receipt:
        """Freezes its processes, and saves. It then ends after `idle_timeout`, or once its scope or room is needed."""
        return parse(Receipt, self._call("POST", "pause", is_repeatable=True))

    def resume(self) -> None:
        """Lets them run on. Raises `LeaseEnded` if they are gone."""
        self._call("POST", "resume", is_repeatable=True)

    def set_allow(self, allow: Sequence[str] | None) -> None:
        """Replaces the lease's own allowlist. With `None`, the template's is all that counts."""
        self._call("PUT", "allow", json={"allow": allow})

    def release(self) -> None:
        """Ends the turn without waiting. The sandbox is saved once the holds are done."""
        if self._path in self._session.leases:
            self._end(Request("POST", f"{self._path}/release", is_repeatable=True))

    def receipt(self) -> Receipt:
        """Releases the lease if need be, and waits for the save. It raises if that fails."""
        if not self._receipt:
            request = Request("POST", f"{self._path}/release", {"wait": True}, is_repeatable=True)
            self._receipt = parse(Receipt, self._end(request))
        return self._receipt

    def discard(self) -> None:
        """Ends the lease and saves nothing. The next one sees the last snapshot."""
        request = Request("POST", f"{self._path}/discard", is_repeatable=True)
        # Whatever becomes of this call, a release must not take its place.
        self._session.leases.pop(self._path, None)
        request.on_cancel = lambda: self._session.errands.put(Request("POST", request.path))
        transport.call(self._server, request)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        if failure:
            self._session.abandon(self._path)
        else:
            self.release()


class Hold(Holder):
    """A permit to write after the release. Any thread or task may use it.

    A `with` block ends it as done, or as unfinished if an exception leaves the block.
    """

    def __init__(self, session: Session, id: str, scope: str, label: str) -> None:
        super().__init__(session, "holds", id, scope)
        self.label = label
        self._is_done = False
        session.add_hold(self, self._path)

    def done(self) -> None:
        """Says that its writes are made. Raises `LeaseEnded` if it had been abandoned."""
        if not self._is_done:
            self._end(Request("DELETE", self._path))
            self._is_done = True

    def status(self, until: Literal["wanted", "ended"] | None = None, timeout: Seconds | None = None) -> HoldStatus:
        """Raises `LeaseEnded` once it has ended."""
        request = Request("GET", self._path, {"until": until, "wait_ms": millis(timeout)})
        return parse(HoldStatus, transport.call(self._server, request))

    def wanted(self, timeout: Seconds | None = None) -> bool:
        """Waits until it is in somebody's way, or has ended. Gives `False` if `timeout` passes first."""
        try:
            return (self.status("wanted", timeout)).wanted
        except LeaseEnded:
            return True

    def ended(self, timeout: Seconds | None = None) -> bool:
        """Waits until it is done or abandoned. Gives `False` if `timeout` passes first."""
        try:
            self.status("ended", timeout)
        except HoldoverError as error:
            if error.status != 410:
                raise
            return True
        return False

    def __enter__(self) -> Self:
        if self._path in self._session.holds:
            self._session.holds[self._path] = True
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        if failure:
            self._session.abandon(self._path)
        else:
            self.done()
