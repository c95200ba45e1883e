"""One turn over Holdover's HTTP API, with a write that lands after the release. It needs no packages."""

import json
import os
from typing import Any
from urllib.request import Request, urlopen

URL = os.environ.get("HOLDOVER_URL", "http://127.0.0.1:7878")
HEADERS = {"Authorization": f"Bearer {os.environ['HOLDOVER_TOKEN']}"}


def call(method: str, path: str, body: dict[str, str] | bytes = b"") -> Any:
    data = body if isinstance(body, bytes) else json.dumps(body).encode()
    with urlopen(Request(URL + path, data, HEADERS, method=method)) as answer:
        return json.loads(answer.read() or "null")


lease = "/v1/leases/" + call("POST", "/v1/leases", {"scope": "user:bob"})["id"]
try:
    print(call("POST", f"{lease}/exec", {"command": "cat MEMORY.md || echo nothing yet"})["stdout"], end="")
    hold = "/v1/holds/" + call("POST", f"{lease}/holds", {"label": "memory-flush"})["id"]
finally:
    call("POST", f"{lease}/release")

# The user has the answer by now. The next turn waits for this write.
call("PUT", f"{hold}/files?path=MEMORY.md", b"Bob prefers tabs.\n")
call("DELETE", hold)
