"""Runs inside a sandbox, between Holdover and one Jupyter kernel.

Each line of input is a cell, as JSON. Each line of output is a cell's id and one message about it.
Any input that arrives while a cell runs interrupts it. When the kernel ends, so does this, with its status.
"""

from __future__ import annotations

import sys

# With `-c`, a file in the workspace could stand in for any module below.
sys.path[:] = [path for path in sys.path if path]

import json
import os
import re
import shutil
import signal
import subprocess
import tempfile
import time
from typing import Any, NoReturn

START_SECONDS = 60
# How long an interrupted cell has to stop, before its kernel is killed.
GRACE_SECONDS = 5
PIECE = 65_536
COLOUR = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")
INSTALL = "install it with `pip install ipykernel` or `apt-get install python3-ipykernel`"
MARK = "\0holdover: end of cell\0"
# Runs in ipykernel, whose threads forward what programs write to its descriptors. A cell's end does not wait for
# them, so this sends a mark down each pipe and waits for that to come out.
AWAIT_NATIVE_OUTPUT = """
import fcntl, os, sys, termios, threading, time

def await_output(stream, pipe):
    # In an empty pipe, the mark is read in one piece.
    deadline = time.monotonic() + 2
    while any(fcntl.ioctl(pipe, termios.FIONREAD, bytes(4))):
        if time.monotonic() > deadline:
            return
        time.sleep(0.001)
    write, arrived = stream.write, threading.Event()

    def notice(text):
        written = len(text) if text == MARK else write(text)
        if MARK in text:
            arrived.set()
        return written

    stream.write = notice
    try:
        os.write(pipe, MARK.encode())
        arrived.wait(2)
    finally:
        stream.write = write

pipes = [(it, os.dup(fd)) for fd, it in [(1, sys.stdout), (2, sys.stderr)] if hasattr(it, "watch_fd_thread")]
shell.events.register("post_run_cell", lambda result: [await_output(*each) for each in pipes])
"""

try:
    import zmq
    from jupyter_client.kernelspec import KernelSpecManager
    from jupyter_client.manager import KernelManager
except ImportError as error:
    sys.exit(f"cells need ipykernel, which the sandbox's `python3` lacks ({error}); {INSTALL}")


def find_kernel(language: str) -> str:
    specs: dict[str, Any] = KernelSpecManager().get_all_specs()
    spoken = {name: str(found["spec"].get("language")).lower() for name, found in specs.items()}
    # A kernel of that very name comes first, and then the one of this interpreter.
    for name in sorted(spoken, key=lambda name: (name != language, name != "python3", name)):
        if language in (name, spoken[name]):
            return name
    known = ", ".join(sorted(set(spoken.values()))) or "none"
    advice = INSTALL if language == "python" else "install one, so that `jupyter kernelspec list` shows it"
    sys.exit(f"the sandbox has no Jupyter kernel for {language!r} (it has: {known}); {advice}")


class Kernel:
    """Speaks to the kernel over plain sockets, since jupyter_client's channels cost more than a short cell does."""

    def __init__(self, language: str) -> None:
        self.name = find_kernel(language)
        # Its key is in here, and no snapshot covers /dev/shm.
        self.folder = tempfile.mkdtemp(prefix="kernel-", dir="/dev/shm")
        self.manager: Any = KernelManager(kernel_name=self.name, connection_file=f"{self.folder}/connection.json")
        self.language = self.manager.kernel_spec.language.lower()
        self.is_ipykernel = any("ipykernel" in word for word in self.manager.kernel_spec.argv)
        options: dict[str, Any] = {}
        if self.is_ipykernel:
            self.manager.transport, self.manager.ip = "ipc", f"{self.folder}/socket"
            # It moves to the workspace only later, where a `random.py` would break its imports.
            options = {"extra_arguments": ["--HistoryManager.hist_file=:memory:"], "cwd": self.folder}
        self.manager.start_kernel(stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, **options)
        self.process = self.manager.provisioner.process
        self.said = b""
        self.poller = zmq.Poller()
        self.poller.register(self.process.stderr.fileno(), zmq.POLLIN)
        self.shell = self.connect(zmq.DEALER, self.manager.shell_port)
        self.published = self.connect(zmq.SUB, self.manager.iopub_port)
        self.published.subscribe(b"")
        self.endings, writer = os.pipe()
        os.set_blocking(writer, False)
        signal.set_wakeup_fd(writer)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        self.poller.register(self.endings, zmq.POLLIN)

    def connect(self, kind: int, port: int) -> Any:
        socket: Any = zmq.Context.instance().socket(kind)
        # At a bound, messages would be dropped, and the cell's last could be among them.
        socket.rcvhwm, socket.reconnect_ivl = 0, 10
        transport = self.manager.transport
        socket.connect(f"{transport}://{self.manager.ip}{':' if transport == 'tcp' else '-'}{port}")
        self.poller.register(socket, zmq.POLLIN)
        return socket

    def send(self, kind: str, **content: Any) -> str:
        return str(self.manager.session.send(self.shell, kind, content)["msg_id"])

    def execute(self, code: str, silent: bool = False) -> str:
        options = {"user_expressions": {}, "allow_stdin": False, "stop_on_error": False}
        return self.send("execute_request", code=code, silent=silent, store_history=not silent, **options)

    def set_variables(self, variables: dict[str, str | None]) -> None:
        if variables and self.is_ipykernel:
            each = "e.pop(n, None) if v is None else e.update({n: v})"
            self.execute(f"[{each} for e in [__import__('os').environ] for n, v in {variables!r}.items()]", silent=True)

    def wait(self, seconds: float | None) -> dict[Any, int]:
        """What can be read. If nothing is left of the kernel, this ends as it did."""
        has_ended = self.process.poll() is not None
        ready = dict(self.poller.poll(50 if has_ended else seconds and seconds * 1000))
        if self.endings in ready:
            os.read(self.endings, PIECE)
        if self.process.stderr.fileno() in ready:
            more = os.read(self.process.stderr.fileno(), PIECE)
            self.said = (self.said + more).replace(MARK.encode(), b"")[-2000:]
            if not more:
                self.poller.unregister(self.process.stderr.fileno())
        if has_ended and self.published not in ready:
            self.end(f"the kernel {self.name!r} ended")
        return ready

    def receive(self, socket: Any) -> tuple[str, str | None, Any]:
        """A message's type, the id of the request that it answers, and its content."""
        frames = socket.recv_multipart()
        header, parent, _, content = frames[frames.index(b"<IDS|MSG>") + 2 :][:4]
        text = content.decode(errors="replace")
        # JSON has no NaN, though Python writes it.
        parsed = json.loads(text, parse_constant=lambda _: None)
        return json.loads(header)["msg_type"], json.loads(parent).get("msg_id"), parsed

    def wait_until_ready(self) -> None:
        """A subscription takes effect unseen, so this asks until an answer is published."""
        deadline, ask_at = time.monotonic() + START_SECONDS, 0.0
        self.send("kernel_info_request")
        while time.monotonic() < deadline:
            ready = self.wait(0.05)
            if self.published in ready:
                return
            if self.shell in ready:
                self.receive(self.shell)
                ask_at = time.monotonic() + 0.05
            elif 0 < ask_at < time.monotonic():
                self.send("kernel_info_request")
                ask_at = 0
        self.end(f"the kernel {self.name!r} did not start within {START_SECONDS} s")

    def end(self, why: str) -> NoReturn:
        self.process.kill()
        status = self.process.wait()
        shutil.rmtree(self.folder, ignore_errors=True)
        print(f"{why}: {self.said.decode(errors='replace')}", flush=True)
        if status < 0:
            if status != -signal.SIGKILL:
                signal.signal(-status, signal.SIG_DFL)
            os.kill(os.getpid(), -status)
        os._exit(status)


class Cell:
    def __init__(self, kernel: Kernel, request: dict[str, Any], is_first: bool) -> None:
        self.kernel, self.id, self.variables = kernel, request["id"], dict(request["env"])
        # One more than Holdover keeps, so that it sees the cut.
        self.room = dict.fromkeys(["stdout", "stderr"], request["limit"] + 1)
        self.error: dict[str, str] | None = None
        self.count: int | None = None
        self.is_busy = self.is_idle = self.has_reply = False
        self.kill_at: float | None = None
        self.interrupt_at = 0.0
        tell(self.id, "started", {"new_kernel": is_first})
        sys.stdout.flush()
        kernel.set_variables(self.variables)
        self.request = kernel.execute(request["code"])

    def take(self, kind: str, content: Any) -> None:
        self.count = content.get("execution_count", self.count)
        if kind == "status":
            self.is_busy, self.is_idle = (content["execution_state"] == state for state in ("busy", "idle"))
        elif kind == "stream" and content["name"] in self.room:
            self.print(content["name"], content["text"])
        elif kind in ("execute_result", "display_data", "update_display_data") and content["data"]:
            tell(self.id, "value" if kind == "execute_result" else "result", content["data"])
        elif kind == "error":
            self.fail(content)
        elif kind == "execute_reply":
            self.has_reply = True
            if content["status"] == "error" and not self.error:
                self.fail(content)
            # IPython gives the help of `name?` in this way.
            for page in content.get("payload", []):
                self.print("stdout", COLOUR.sub("", page.get("data", {}).get("text/plain", "")))

    def print(self, stream: str, text: str) -> None:
        text = text.replace(MARK, "")[: self.room[stream]]
        self.room[stream] -= len(text)
        for start in range(0, len(text), PIECE):
            tell(self.id, stream, text[start : start + PIECE])

    def fail(self, content: Any) -> None:
        name, value = (str(content.get(key, ""))[: PIECE // 2] for key in ("ename", "evalue"))
        traceback = COLOUR.sub("", "\n".join(content.get("traceback", [])))
        self.error = {"name": name, "value": value, "traceback": traceback[-PIECE:]}

    def interrupt(self) -> None:
        self.kill_at = self.kill_at or time.monotonic() + GRACE_SECONDS

    def advance(self) -> bool:
        """Does what is due, and says whether the cell is over."""
        # An interrupt that lands outside the cell's own code costs the reply.
        if self.is_idle and (self.has_reply or self.kill_at):
            self.kernel.set_variables({name: os.environ.get(name) for name in self.variables})
            tell(self.id, "end", {"error": self.error, "execution_count": self.count})
            return True
        now = time.monotonic()
        if self.kill_at and now > self.kill_at:
            self.kernel.end("the cell did not stop")
        # A kernel ignores one that comes just before the code begins, so it is repeated.
        if self.kill_at and self.is_busy and now > self.interrupt_at:
            self.kernel.manager.interrupt_kernel()
            self.interrupt_at = now + 1
        return False


def tell(cell: str, kind: str, content: object) -> None:
    line = json.dumps({kind: content}, ensure_ascii=False, separators=(",", ":"))
    sys.stdout.buffer.write(f"{cell} {line}\n".encode(errors="replace"))


def take_request(pending: bytearray) -> Any:
    """The last line, unless something has followed it. Whoever sent any other has gone."""
    if not pending.endswith(b"\n"):
        return None
    line = pending[pending.rfind(b"\n", 0, -1) + 1 :]
    pending.clear()
    try:
        return json.loads(line)
    except ValueError:
        return None


def main() -> None:
    kernel = Kernel(sys.argv[1].lower())
    signal.signal(signal.SIGTERM, lambda *_: kernel.end("the kernel was stopped"))
    kernel.wait_until_ready()
    if kernel.is_ipykernel:
        kernel.execute(f"exec({AWAIT_NATIVE_OUTPUT!r}, dict(MARK={MARK!r}, shell=get_ipython()))", silent=True)
        kernel.execute(f"__import__('os').chdir({os.getcwd()!r})", silent=True)
    kernel.poller.register(0, zmq.POLLIN)
    cell: Cell | None = None
    pending, is_first = bytearray(), True
    while True:
        ready = kernel.wait(0.05 if cell and cell.kill_at else None)
        if 0 in ready:
            pending += os.read(0, 1 << 20) or kernel.end("the input was closed")
            if cell:
                cell.interrupt()
        for socket in (kernel.shell, kernel.published):
            if socket in ready:
                kind, request, content = kernel.receive(socket)
                if cell and request == cell.request:
                    cell.take(kind, content)
        if cell and cell.advance():
            cell = None
        if not cell and kernel.process.poll() is None and (asked := take_request(pending)):
            if (asked["language"] or kernel.name).lower() in (kernel.name, kernel.language):
                cell, is_first = Cell(kernel, asked, is_first), False
            else:
                tell(asked["id"], "other_language", kernel.language)
        sys.stdout.flush()


main()
