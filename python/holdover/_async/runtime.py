"""How the asyncio client waits. `_sync.runtime` is its counterpart."""

import asyncio
import functools
from asyncio import Lock, Task, sleep
from asyncio import to_thread as blocking
from collections.abc import AsyncIterable, AsyncIterator, Callable, Coroutine, Generator, Iterable
from typing import IO, Any, ParamSpec, TypeVar

__all__ = ["Content", "Lock", "Task", "blocking", "chunks", "join", "opens", "sleep", "start", "wait_for"]

P = ParamSpec("P")
T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)

Content = bytes | bytearray | memoryview | str | IO[bytes] | Iterable[bytes] | AsyncIterable[bytes]


class Opening(Coroutine[Any, Any, T_co]):
    """A call that gives something to close. Await it, or go straight to `async with` or `async for`."""

    def __init__(self, call: Coroutine[Any, Any, T_co]) -> None:
        self.call = call

    def send(self, value: Any) -> Any:
        return self.call.send(value)

    def throw(self, *error: Any) -> Any:
        return self.call.throw(*error)

    def close(self) -> None:
        self.call.close()

    def __await__(self) -> Generator[Any, Any, T_co]:
        return self.call.__await__()

    async def __aenter__(self) -> T_co:
        opened: Any = await self.call
        self.opened = opened
        entered: T_co = await opened.__aenter__()
        return entered

    async def __aexit__(self, *error: object) -> None:
        await self.opened.__aexit__(*error)

    async def __aiter__(self: "Opening[AsyncIterable[T]]") -> AsyncIterator[T]:
        async with self as items:
            async for item in items:
                yield item


def opens(function: Callable[P, Coroutine[Any, Any, T]]) -> Callable[P, Opening[T]]:
    @functools.wraps(function)
    def opening(*arguments: P.args, **options: P.kwargs) -> Opening[T]:
        return Opening(function(*arguments, **options))

    return opening


async def wait_for(descriptor: int, for_writing: bool, timeout: float | None) -> bool:
    loop = asyncio.get_running_loop()
    ready: asyncio.Future[bool] = loop.create_future()

    def wake(is_ready: bool) -> None:
        if not ready.done():
            ready.set_result(is_ready)

    add, remove = (loop.add_writer, loop.remove_writer) if for_writing else (loop.add_reader, loop.remove_reader)
    add(descriptor, wake, True)
    timer = loop.call_later(timeout, wake, False) if timeout else None
    try:
        return await ready
    finally:
        remove(descriptor)
        if timer:
            timer.cancel()


async def chunks(content: Any) -> AsyncIterator[bytes]:
    if isinstance(content, AsyncIterable):
        async for chunk in content:
            yield chunk
        return
    # Any other source may block, as a file does.
    source = iter(content)
    while (chunk := await blocking(next, source, None)) is not None:
        yield chunk


def start(session: Any, work: Callable[[], Coroutine[Any, Any, T]]) -> Task[T]:
    task = asyncio.create_task(work())
    session.tasks.add(task)
    task.add_done_callback(session.tasks.discard)
    return task


async def join(tasks: set[Any]) -> None:
    loop, own = asyncio.get_running_loop(), asyncio.current_task()
    while running := [task for task in tasks.copy() if task.get_loop() is loop and task is not own and not task.done()]:
        await asyncio.wait(running)
