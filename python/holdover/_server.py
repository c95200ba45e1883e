"""Finds the server, or has the `holdover` binary run a private one."""

import json
import logging
import os
import shutil
import ssl
import subprocess
import threading
import weakref
from collections import deque
from importlib import metadata
from urllib.parse import urlsplit

from ._connection import Connection
from .errors import Closed, HoldoverError, Internal, InvalidSettings

log = logging.getLogger("holdover")

MAX_IDLE_CONNECTIONS = 32


class Address:
    def __init__(self, url: str, token: str) -> None:
        try:
            parts = urlsplit(url.strip())
            port = parts.port or {"http": 80, "https": 443}[parts.scheme]
            if parts.scheme not in ("http", "https") or not parts.hostname or " " in url.strip():
                raise ValueError(url)
        except (KeyError, ValueError):
            raise InvalidSettings("the server's URL must look like http://127.0.0.1:7878") from None
        if not (token.isascii() and token.isprintable()):
            raise InvalidSettings("the token must be printable ASCII")
        self.url, self.host, self.port, self.prefix = url.strip(), parts.hostname, port, parts.path.rstrip("/")
        self.tls = ssl.create_default_context() if parts.scheme == "https" else None
        self.headers = f"Host: {parts.netloc.rpartition('@')[2]}\r\nAuthorization: Bearer {token}\r\n"


def find_binary() -> str:
    """The one that was installed with this package, even if its folder is not on the PATH."""
    installed = [file for package in metadata.distributions(name="holdover") for file in package.files or ()]
    found = next((str(file.locate()) for file in installed if file.name == "holdover"), None) or shutil.which(
        "holdover"
    )
    if not found:
        raise InvalidSettings("the `holdover` binary is missing; install this package again, or set HOLDOVER_URL")
    return found


class Server:
    def __init__(self, url: str | None, token: str | None, options: list[str]) -> None:
        given = {"HOLDOVER_URL": url, "HOLDOVER_TOKEN": token}
        self.environment = dict(os.environ) | {name: value for name, value in given.items() if value}
        self.options, self.folder = options, os.getcwd()
        self.address: Address | None = None
        self.idle: deque[Connection] = deque()
        self.connections: weakref.WeakSet[Connection] = weakref.WeakSet()
        self.is_closed = False
        self.companion: subprocess.Popen[bytes] | None = None
        self.lock = threading.Lock()

    def find(self) -> Address:
        """Blocks while a private server starts."""
        with self.lock:
            if self.is_closed:
                raise Closed("this Holdover has been closed; make another")
            if not self.address:
                url, token = (self.environment.get(name, "").strip() for name in ("HOLDOVER_URL", "HOLDOVER_TOKEN"))
                self.address = Address(url, token) if url and token and not self.options else self.ask_companion()
            return self.address

    def forget_if_gone(self) -> bool:
        """A private server may have been killed, and a shared one that has restarted has another token."""
        with self.lock:
            has_gone = self.companion is not None and self.companion.poll() is not None
            if has_gone:
                self.address = None
                if error := self.end_companion():
                    log.warning("starting another server: %s", error)
            return has_gone

    def ask_companion(self) -> Address:
        # In a session of its own it does not get Ctrl-C, after which this program still has to release.
        self.companion = self.companion or subprocess.Popen(
            [find_binary(), "companion", *self.options],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=self.environment,
            cwd=self.folder,
            start_new_session=True,
        )
        line = self.companion.stdout.readline() if self.companion.stdout else b""
        said = json.loads(line or "{}")
        if "url" in said:
            return Address(said["url"], said["token"])
        raise self.end_companion(line) or Internal("the `holdover` binary ended without an answer")

    def end_companion(self, said: bytes = b"") -> HoldoverError | None:
        """The end of its input makes it save everything and exit. It gets that too if this program is killed."""
        companion, self.companion = self.companion, None
        if not companion:
            return None
        if said := said + companion.communicate()[0]:
            return HoldoverError.from_problem(json.loads(said))
        if companion.returncode:
            return Internal(f"the private server ended with {companion.returncode}; the next one saves what it left")
        return None

    def close(self) -> None:
        with self.lock:
            self.is_closed, self.address = True, None
            self.idle.clear()
            # This stops the commands of streams that are still open.
            for connection in list(self.connections):
                connection.close()
            if error := self.end_companion():
                raise error

    def forget_parent(self) -> None:
        """After a fork: the connections and the private server's life stay the parent's."""
        self.idle, self.lock = deque(), threading.Lock()
        for connection in list(self.connections):
            connection.is_closed = True
            connection.socket.close()
        companion, self.companion = self.companion, None
        if companion and companion.stdin and companion.stdout:
            companion.stdin.close()
            companion.stdout.close()
            companion.returncode = 0
