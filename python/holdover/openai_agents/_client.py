"""The SDK's client, and what happens when a session closes."""

import asyncio
import contextvars
import uuid
from collections.abc import Awaitable, Callable
from typing import Literal

from agents.sandbox.manifest import Manifest
from agents.sandbox.session import BaseSandboxClient, BaseSandboxClientOptions, SandboxSession, SandboxSessionState
from agents.sandbox.session.dependencies import Dependencies
from agents.sandbox.session.manager import Instrumentation
from agents.sandbox.snapshot import LocalSnapshotSpec, NoopSnapshot, SnapshotBase, SnapshotSpec, resolve_snapshot
from agents.sandbox.snapshot_defaults import default_local_snapshot_base_dir

from .. import AsyncHold, AsyncHoldover, Holdover
from .._async import runtime
from .._server import log
from ._session import HoldoverSandboxSession, HoldoverSandboxSessionState
from ._turns import Turns

HOLD_LABEL = "agent-memory"

Steps = list[Callable[[], Awaitable[None]]]


class HoldoverSandboxClientOptions(BaseSandboxClientOptions):
    type: Literal["holdover"] = "holdover"
    scope: str | None = None
    """Whose files the agent gets. Without it, each new session gets a new scope."""
    template: str | None = None

    def __init__(self, scope: str | None = None, template: str | None = None, type: str = "holdover") -> None:
        super().__init__(scope=scope, template=template, type=type)


class _ClosingSession(SandboxSession):
    """Runs the hooks that write memories under a hold, and after the run has returned where that is safe."""

    _inner: HoldoverSandboxSession
    may_defer: Callable[[], bool]
    _flush: asyncio.Task[None] | None = None
    _afterwards: Steps | None = None
    """The hooks, and then what was asked for while they ran."""

    async def run_pre_stop_hooks(self) -> None:
        inner = self._inner
        if self._flush:
            return None
        if self._pre_stop_hooks_ran or not self._pre_stop_hooks or not await inner.running():
            return await super().run_pre_stop_hooks()
        inner.wind_down()
        # The lease stays too, since a model may take longer than `max_defer`.
        hold = await (await inner.lease()).hold(HOLD_LABEL)
        is_awaited = self._aclose_lock is not None and self._aclose_lock.locked()
        if is_awaited or not isinstance(self.state.snapshot, NoopSnapshot) or not self.may_defer():
            return await self._run_hooks(hold)
        steps: Steps = [lambda: self._run_hooks(hold)]
        self._afterwards = steps
        # Outside the run's context, whose end would cancel it.
        self._flush = contextvars.Context().run(runtime.start, hold._session, lambda: self._run_steps(steps))

    async def _run_hooks(self, hold: AsyncHold) -> None:
        self._inner._sandbox = hold
        try:
            async with hold:
                await super().run_pre_stop_hooks()
        finally:
            self._inner._sandbox = None
            # These calls went through the hold.
            self._inner._interactive.clear()

    async def _run_steps(self, steps: Steps) -> None:
        try:
            while steps:
                try:
                    await steps.pop(0)()
                except Exception:  # noqa: BLE001
                    log.exception("an agent's session on %r did not close cleanly", self._inner.state.scope)
        except asyncio.CancelledError:
            await super().shutdown()
            raise
        finally:
            self._afterwards = self._flush = None

    async def _now_or_afterwards(self, step: Callable[[], Awaitable[None]]) -> None:
        if self._afterwards is None:
            await step()
        else:
            self._afterwards.append(step)

    async def start(self) -> None:
        await self._wait_for_flush()
        await super().start()

    async def aclose(self) -> None:
        await self._wait_for_flush()
        await super().aclose()

    async def _wait_for_flush(self) -> None:
        if self._flush and self._flush is not asyncio.current_task():
            await asyncio.wait([self._flush])

    async def stop(self) -> None:
        await self._now_or_afterwards(super().stop)

    async def shutdown(self) -> None:
        await self._now_or_afterwards(super().shutdown)


class HoldoverSandboxClient(BaseSandboxClient[HoldoverSandboxClientOptions | None]):
    """A run is one turn with a scope. Holdover saves what it changed, so the SDK archives nothing unless told to."""

    backend_id = "holdover"
    supports_default_options = True

    def __init__(
        self,
        holdover: AsyncHoldover | Holdover,
        *,
        instrumentation: Instrumentation | None = None,
        dependencies: Dependencies | None = None,
    ) -> None:
        self._holdover, self._instrumentation, self._dependencies = holdover, instrumentation, dependencies
        self._turns = Turns(AsyncHoldover.sharing(holdover))

    def _may_defer(self) -> bool:
        """Only the end of an `async with` block is sure to wait for a task."""
        return isinstance(self._holdover, AsyncHoldover) and self._holdover._session.depth > 0

    def _session(self, state: HoldoverSandboxSessionState, is_resumed: bool) -> SandboxSession:
        inner = HoldoverSandboxSession(self._turns, state, is_resumed)
        session = _ClosingSession(
            inner, instrumentation=self._instrumentation, dependencies=self._resolve_dependencies()
        )
        session.may_defer = self._may_defer
        return session

    async def create(
        self,
        *,
        snapshot: SnapshotSpec | SnapshotBase | None = None,
        manifest: Manifest | None = None,
        options: HoldoverSandboxClientOptions | None = None,
    ) -> SandboxSession:
        options, session_id = options or HoldoverSandboxClientOptions(), uuid.uuid4()
        is_default = isinstance(snapshot, LocalSnapshotSpec) and snapshot.base_path == default_local_snapshot_base_dir()
        state = HoldoverSandboxSessionState(
            session_id=session_id,
            scope=f"agent:{session_id.hex}" if options.scope is None else options.scope,
            template=options.template,
            manifest=self._validate_manifest_for_create(manifest or Manifest()),
            snapshot=resolve_snapshot(None if is_default else snapshot, str(session_id)),
        )
        return self._session(state, is_resumed=False)

    async def resume(self, state: SandboxSessionState) -> SandboxSession:
        if not isinstance(state, HoldoverSandboxSessionState):
            raise TypeError(f"this client resumes Holdover's sessions, and not one of {state.type!r}")
        return self._session(state, is_resumed=True)

    async def delete(self, session: SandboxSession) -> SandboxSession:
        """Releases the scope. Its files stay, since the SDK calls this after every run; `Holdover.delete` erases them."""
        await session.shutdown()
        return session

    def deserialize_session_state(self, payload: dict[str, object]) -> SandboxSessionState:
        return self._deserialize_session_state_payload(payload, HoldoverSandboxSessionState)
