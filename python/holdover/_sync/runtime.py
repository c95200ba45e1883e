"""How the blocking client waits. `_async.runtime` is its counterpart."""

import contextvars
import select
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future as Task
from concurrent.futures import wait
from threading import Lock
from time import sleep
from typing import IO, Any, TypeVar

__all__ = ["Content", "Lock", "Task", "blocking", "chunks", "join", "sleep", "start", "wait_for"]

T = TypeVar("T")

Content = bytes | bytearray | memoryview | str | IO[bytes] | Iterable[bytes]


def wait_for(descriptor: int, for_writing: bool, timeout: float | None) -> bool:
    poll = select.poll()
    poll.register(descriptor, select.POLLOUT if for_writing else select.POLLIN)
    return bool(poll.poll(timeout and timeout * 1000))


def blocking(function: Callable[..., T], *arguments: Any) -> T:
    return function(*arguments)


def chunks(content: Any) -> Iterator[bytes]:
    yield from content


def start(session: Any, work: Callable[[], T]) -> Task[T]:
    task: Task[T] = Task()

    def run() -> None:
        try:
            task.set_result(work())
        except BaseException as error:  # noqa: BLE001
            task.set_exception(error)

    task.set_running_or_notify_cancel()
    session.threads.add(task)
    task.add_done_callback(session.threads.discard)
    threading.Thread(target=contextvars.copy_context().run, args=[run], name="holdover-task", daemon=False).start()
    return task


def join(tasks: set[Any]) -> None:
    while running := [task for task in tasks.copy() if isinstance(task, Task) and not task.done()]:
        wait(running)
