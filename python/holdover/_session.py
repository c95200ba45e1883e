"""What one client has open, and the thread that renews its leases and cleans up after cancelled calls."""

import atexit
import os
import queue
import threading
import time
import uuid
import weakref
from dataclasses import dataclass
from typing import Any

from ._request import Request
from ._server import Server, log
from ._sync import runtime, transport
from .errors import HoldoverError

ERRAND_SECONDS = 30


@dataclass
class Renewal:
    interval: float
    due: float


class Session:
    def __init__(self, server: Server) -> None:
        self.server = server
        self.depth = 0
        """How many `with` blocks it is in."""
        self.reset()
        _sessions.add(self)

    def reset(self) -> None:
        self.leases: dict[str, Renewal] = {}
        self.holds: dict[str, bool] = {}
        """Each open hold, and whether a `with` block has it."""
        self.acquiring: dict[int, Request] = {}
        self.threads: set[Any] = set()
        self.tasks: set[Any] = set()
        # A finalizer may add to this at any point of any thread, which only this kind of queue allows.
        self.errands: queue.SimpleQueue[Request | threading.Event | None] = queue.SimpleQueue()
        self.keeper: threading.Thread | None = None
        self.lock = threading.Lock()

    def keyed(self, request: Request, cancel_at: str) -> Request:
        """Makes a request safe to repeat. The server then runs it to its end, unless it is told otherwise."""
        header = f"Idempotency-Key: {uuid.uuid4().hex}\r\n"
        request.headers, request.is_repeatable = request.headers + header, True
        request.on_cancel = lambda: self.errands.put(Request("POST", f"{cancel_at}/cancel", headers=header))
        self.start_keeper()
        return request

    def start_keeper(self) -> None:
        with self.lock:
            if not self.keeper and not self.server.is_closed:
                self.keeper = threading.Thread(target=self.keep, name="holdover-keeper", daemon=True)
                self.keeper.start()

    def add_lease(self, lease: object, path: str, ttl_ms: int) -> None:
        interval = ttl_ms / 3000
        self.leases[path] = Renewal(interval, time.monotonic() + interval)
        weakref.finalize(lease, self.abandon, path).atexit = False
        self.errands.put(None)

    def add_hold(self, hold: object, path: str) -> None:
        self.holds[path] = False
        weakref.finalize(hold, self.abandon, path).atexit = False

    def abandon(self, path: str) -> None:
        """Releases a lease or gives up a hold, if that is still open, without waiting."""
        if self.leases.pop(path, None):
            self.errands.put(Request("POST", f"{path}/release"))
        elif self.holds.pop(path, None) is not None:
            self.errands.put(Request("DELETE", path, {"unfinished": True}))

    def keep(self) -> None:
        while True:
            for path, renewal in self.leases.copy().items():
                if renewal.due <= time.monotonic():
                    renewal.due = time.monotonic() + renewal.interval
                    if not self.run(Request("POST", f"{path}/renew")):
                        renewal.due = float("inf")
            due = min((renewal.due for renewal in self.leases.copy().values()), default=float("inf"))
            try:
                errand = self.errands.get(timeout=min(max(due - time.monotonic(), 0), 3600))
            except queue.Empty:
                continue
            if isinstance(errand, threading.Event):
                return errand.set()
            if errand:
                self.run(errand)

    def run(self, errand: Request, timeout: float | None = ERRAND_SECONDS) -> bool:
        """Says whether its lease or hold may still be there."""
        errand.is_repeatable, errand.timeout = True, timeout
        try:
            transport.call(self.server, errand)
        except HoldoverError as error:
            if error.status in (404, 410):
                return False
            log.warning("a lease or a hold could not be renewed or ended: %s", error)
        except Exception:  # noqa: BLE001
            log.exception("a lease or a hold could not be renewed or ended")
        return True

    def join_threads(self) -> None:
        runtime.join(self.threads)

    def close(self, is_patient: bool) -> None:
        """Releases, waits for holds, and ends a private server. Without patience, it waits only for holds in use."""
        # First, or the releases would let them in.
        for request in self.acquiring.copy().values():
            if request.on_cancel:
                request.on_cancel()
        for path in list(self.leases):
            self.abandon(path)
        for path, is_in_use in self.holds.copy().items():
            if is_patient or is_in_use:
                # The server bounds this, by `max_defer`.
                self.run(Request("GET", path, {"until": "ended"}), timeout=None)
            self.abandon(path)
        with self.lock:
            keeper, self.keeper = self.keeper, None
        if keeper:
            self.errands.put(finished := threading.Event())
            finished.wait()
        self.server.close()


_sessions: weakref.WeakSet[Session] = weakref.WeakSet()


@atexit.register
def _close_all() -> None:
    for session in list(_sessions):
        # No thread or task is left that could finish one.
        session.holds = dict.fromkeys(session.holds, False)
        try:
            session.close(is_patient=False)
        except HoldoverError:
            log.exception("Holdover did not close cleanly")


def _forget_parent() -> None:
    for session in _sessions:
        session.reset()
        session.server.forget_parent()


os.register_at_fork(after_in_child=_forget_parent)
