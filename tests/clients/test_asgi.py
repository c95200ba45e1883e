import asyncio
import os
import signal
import socket
import subprocess
import sys
from typing import Annotated

import httpx2
import pytest
from conftest import BINARY, ROOT
from fastapi import BackgroundTasks, Depends, FastAPI, HTTPException, WebSocket
from fastapi.responses import StreamingResponse
from fastapi.testclient import TestClient
from holdover import AsyncHoldover, Holdover, errors
from holdover.asgi import LazyLease, Sandboxes
from test_python_lifecycle import children

Lazy = Annotated[LazyLease, Depends()]


def test_a_lease_is_taken_on_first_use_and_lasts_as_long_as_the_body(configure):
    def scope_of(request):
        if "user" not in request.query_params:
            raise HTTPException(401)
        return request.query_params["user"]

    app, holdover, seen = FastAPI(), AsyncHoldover(), []
    app.add_middleware(Sandboxes, holdover=holdover, scope_of=scope_of)

    @app.get("/unused")
    async def unused(_: Lazy):
        return "unused"

    @app.get("/stream")
    async def stream(sandbox: Lazy, background: BackgroundTasks):
        first, second = await asyncio.gather(sandbox.get(label="first"), sandbox.get())
        assert first is second

        async def body():
            yield (await first.exec("echo streamed | tee file")).stdout

        async def afterwards():
            seen.append((await holdover.exec("a", "cat file", wait=60)).stdout)
            with pytest.raises(errors.LeaseEnded):
                await sandbox.get()

        background.add_task(afterwards)
        return StreamingResponse(body())

    @app.get("/again")
    async def again(sandbox: Lazy):
        await (await sandbox.get()).write("file", "before")
        await holdover.release("a")
        return await (await sandbox.get()).read_text("file")

    @app.get("/fail")
    async def fail(sandbox: Lazy, path: str):
        await (await sandbox.get()).read(path)
        raise ZeroDivisionError

    @app.websocket("/talk")
    async def talk(socket: WebSocket, sandbox: Lazy):
        await socket.accept()
        await sandbox.get()
        async for message in socket.iter_text():
            async with sandbox.turn() as lease:
                await socket.send_text((await lease.exec(message)).stdout)

    with TestClient(app, raise_server_exceptions=False) as client:
        blocking = Holdover.sharing(holdover)
        assert client.get("/unused").json() == "unused" and blocking.scopes() == []
        assert client.get("/stream").status_code == 401
        assert (client.get("/stream?user=a").text, seen) == ("streamed\n", ["streamed\n"])
        assert client.get("/again?user=a").json() == "before"
        assert client.get("/fail?user=a&path=file").status_code == 500
        missing = client.get("/fail?user=a&path=missing")
        assert (missing.status_code, missing.json()["code"]) == (404, "file_not_found")
        with client.websocket_connect("/talk?user=a") as socket:
            for word in ("one", "two"):
                socket.send_text("cat file")
                before = socket.receive_text()
                blocking.exec("a", f"printf {word} > file", wait=60)
            assert before == "one"
    with pytest.raises(errors.Closed):
        blocking.scopes()


@pytest.mark.parametrize("also_its_server", [False, True])
def test_the_example_gateway_saves_its_transcript_on_sigterm(environment, also_its_server):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    argv, env = [sys.executable, "-u", ROOT / "examples/gateway.py"], environment | {"PORT": str(port)}
    gateway = subprocess.Popen(argv, env=env, stderr=subprocess.PIPE, text=True)
    try:
        assert any("running on" in line for line in gateway.stderr)
        for count in range(2):
            url = f"http://127.0.0.1:{port}/chat/alice"
            answer = httpx2.post(url, json={"message": f"number {count}"}, timeout=60, trust_env=False)
            assert f"sent {count} " in answer.json()["answer"]
        # As a service manager does.
        for child in children(gateway.pid) * also_its_server:
            os.kill(child, signal.SIGTERM)
    finally:
        gateway.terminate()
        log = gateway.communicate()[1]
    assert "Traceback" not in log and "shutdown complete" in log, log
    transcript = subprocess.check_output([BINARY, "cat", "user:alice:/workspace/transcript.jsonl"], env=environment)
    assert b"number 0" in transcript and b"number 1" in transcript
