"""The options that several calls share, and the JSON that they become."""

import math
import os
import re
from base64 import b64encode
from collections.abc import Mapping, Sequence
from typing import Any, TypedDict

from ._request import Path, Seconds, millis

Command = str | Sequence[Path]
"""Text for the template's shell, or a program and its arguments, which no shell interprets."""


class LaunchOptions(TypedDict, total=False):
    cwd: Path | None
    """Where it starts, if not in `/workspace`."""
    env: Mapping[str, str] | None
    user: str | None
    """A name, `uid` or `uid:gid`."""


class ExecOptions(LaunchOptions, total=False):
    stdin: bytes | str | None
    timeout: Seconds | None
    """Kills it after this long, instead of after the template's `exec_timeout`. `math.inf` is no limit."""


class Credential(TypedDict):
    """A header that the proxy adds to the sandbox's requests for one origin. The sandbox never sees it."""

    origin: str
    header: str
    value: str


class Terms(TypedDict, total=False):
    template: str | None
    """The template of a new scope."""
    wait: Seconds | None
    """How long to wait for the scope's turn."""
    label: str | None
    allow: Sequence[str] | None
    """Narrows the template's allowlist."""
    max_defer: Seconds | None
    """How long holds may outlast the release, if that is less than the template's."""
    credentials: Sequence[Credential] | None
    """They end with the lease and its holds, and are never stored."""
    traceparent: str | None
    """Puts the turn's trace under this W3C trace context."""


class LeaseOptions(Terms, total=False):
    env: Mapping[str, str] | None
    """Variables for its commands and cells. They are never stored."""
    ttl: Seconds | None
    """How long it outlives this program, which renews it."""
    autosave: bool | None
    """Saves its files within seconds of each change. Each such save replaces the one before."""


class TurnOptions(ExecOptions, Terms, total=False): ...


class CellOptions(TypedDict, total=False):
    language: str | None
    """The language or the name of one of the image's Jupyter kernels. A new context's default is Python."""
    context: str | None
    """Names a kernel that shares no variables with others."""
    timeout: Seconds | None
    """Interrupts the cell after this long, and keeps the kernel."""
    env: Mapping[str, str] | None
    """Variables for this cell alone."""
    cwd: Path | None
    """Where its kernel starts, if that is new."""


def encode(options: Mapping[str, Any]) -> dict[str, Any]:
    """The server refuses any name that it does not know."""
    body: dict[str, Any] = {}
    for name, value in options.items():
        if value is None or name == "traceparent":
            continue
        if name == "timeout" and value == math.inf:
            body["no_timeout"] = True
        elif name in ("timeout", "wait", "ttl", "max_defer"):
            body[f"{name}_ms"] = millis(value)
        elif name == "stdin":
            body[name] = b64encode(value.encode() if isinstance(value, str) else value).decode()
        elif name == "env":
            body[name] = dict(value)
        else:
            body[name] = os.fspath(value) if name == "cwd" else value
    return body


def trace_header(options: Mapping[str, Any]) -> str:
    """A malformed one begins a new trace, as its standard says."""
    given = options.get("traceparent") or ""
    return f"traceparent: {given}\r\n" if re.fullmatch("[0-9a-f-]+", given) else ""


def launch(command: Command, options: Mapping[str, Any], **more: Any) -> dict[str, Any]:
    program = {"command": command} if isinstance(command, str) else {"argv": [os.fspath(word) for word in command]}
    return {**program, **encode(options), **more}
