"""A FastAPI gateway that answers first, and mirrors the transcript into the user's sandbox afterwards.

    pip install '.[asgi]' fastapi uvicorn
    python examples/gateway.py
    curl localhost:8000/chat/alice --json '{"message": "hello"}'

It needs no model key: its "model" counts the lines of the transcript.
"""

import asyncio
import json
import os
from typing import Annotated

import uvicorn
from fastapi import Body, Depends, FastAPI
from holdover import AsyncHold, AsyncHoldover
from holdover.asgi import LazyLease, Sandboxes

app = FastAPI()
# A real gateway takes the user from its own authentication, and not from the path.
app.add_middleware(Sandboxes, holdover=AsyncHoldover(), scope_of=lambda request: f"user:{request.path_params['user']}")


@app.post("/chat/{user}")
async def chat(message: Annotated[str, Body(embed=True)], sandbox: Annotated[LazyLease, Depends()]) -> dict[str, str]:
    lease = await sandbox.get()
    earlier = await lease.exec("touch transcript.jsonl; wc -l < transcript.jsonl")
    answer = f"You have sent {earlier.stdout.strip()} message(s) before this one."

    async def mirror(hold: AsyncHold) -> None:
        await asyncio.sleep(1)  # As long as a summary might take.
        await hold.append("transcript.jsonl", json.dumps({"user": message, "agent": answer}) + "\n")

    # The answer goes out now. The user's next request waits for this write, and so does a shutdown.
    await lease.spawn("transcript", mirror)
    return {"answer": answer}


if __name__ == "__main__":
    uvicorn.run(app, port=int(os.environ.get("PORT", "8000")))
