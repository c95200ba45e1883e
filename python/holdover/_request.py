"""A request to the server, before it is sent."""

import json
import math
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from datetime import timedelta
from typing import Any
from urllib.parse import quote

from .errors import InvalidRequest

Seconds = float | timedelta
Path = str | os.PathLike[str]


@dataclass(slots=True)
class Request:
    method: str
    path: str
    query: Mapping[str, Any] | None = None
    json: Mapping[str, Any] | None = None
    body: Any = b""
    headers: str = ""
    is_repeatable: bool = False
    """Whether it may be sent again when nobody knows if it took effect. A `GET` always may."""
    on_cancel: Callable[[], None] | None = None
    timeout: float | None = None

    def target(self) -> str:
        if not self.query:
            return self.path
        pairs = [(name, value) for name, given in self.query.items() for value in _values(given)]
        return f"{self.path}?{'&'.join(f'{name}={quote(value)}' for name, value in pairs)}"

    def encode_json(self) -> bytes:
        return json.dumps({name: value for name, value in (self.json or {}).items() if value is not None}).encode()


def _values(given: Any) -> list[bytes]:
    if given is None:
        return []
    if isinstance(given, (list, tuple)):
        return [os.fsencode(value) for value in given]
    return [str(given).lower().encode() if isinstance(given, int) else os.fsencode(given)]


def segment(name: str | int) -> str:
    """A name as one step of a path."""
    if name in ("", ".", ".."):
        raise InvalidRequest(f"{name!r} is not a name")
    return quote(str(name), safe="", errors="surrogatepass")


def millis(time: Seconds | None) -> int | None:
    if time is None:
        return None
    return math.ceil((time.total_seconds() if isinstance(time, timedelta) else time) * 1000)
