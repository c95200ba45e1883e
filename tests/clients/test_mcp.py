import asyncio
import base64
import subprocess

import httpx2
import pytest
from conftest import BINARY
from mcp import Client, StdioServerParameters
from mcp.client.stdio import stdio_client
from mcp.client.streamable_http import streamable_http_client


async def two_sessions(connect, mode, saved):
    async def call(client, tool, **arguments):
        result = await client.call_tool(tool, arguments)
        assert not result.is_error, result.content
        return result.content[0].text

    async with Client(connect(), mode=mode) as client:
        tools = (await client.list_tools()).tools
        assert " ".join(tool.name for tool in tools) == "run run_code read write edit search services history rollback"
        assert all(tool.description and "scope" not in tool.input_schema["properties"] for tool in tools)
        await call(client, "write", path="a.txt", content="one\n")
        await call(client, "edit", path="a.txt", old="one", new="two")
        assert saved() == "two\n"
        assert await call(client, "search", pattern="t.o") == "a.txt:1:two\n"
        assert "truncated" in await call(client, "run", command="seq 1 100000; sleep 600 &")
        assert "exited with 0" in await call(client, "run", command="pidof sleep")
        await call(client, "services", action="start", name="web", command="exec sleep 601")
        assert (await client.call_tool("read", {"path": "missing"})).is_error

    async with Client(connect(), mode=mode) as client:
        assert "web is running" in await call(client, "services", action="list")
        assert "snapshot 2" in await call(client, "history")
        await call(client, "rollback", snapshot=1)
        assert await call(client, "read", path="a.txt") == "1\tone\n"


@pytest.mark.parametrize("mode", ["auto", "legacy"])
@pytest.mark.parametrize("transport", ["stdio", "http"])
def test_a_model_works_in_the_operators_scope(environment, serve, transport, mode):
    url = serve() if transport == "http" else None

    def connect():
        if url:
            http = httpx2.AsyncClient(headers={"Authorization": "Bearer test"}, timeout=60, trust_env=False)
            return streamable_http_client(f"{url}/mcp?scope=alice", http_client=http)
        return stdio_client(StdioServerParameters(command=BINARY, args=["mcp", "--scope", "alice"], env=environment))

    def saved():
        return subprocess.check_output([BINARY, "cat", "alice:/workspace/a.txt"], env=environment, text=True)

    asyncio.run(two_sessions(connect, mode, saved))


async def test_a_model_gets_a_plot_back(environment, kernels):
    server = StdioServerParameters(command=BINARY, args=["mcp"], env=environment)
    async with Client(stdio_client(server)) as client:
        first = await client.call_tool("run_code", {"code": "from matplotlib import pyplot; points = [1, 4, 9]"})
        assert "kernel is new" in first.content[0].text
        text, image = (await client.call_tool("run_code", {"code": "pyplot.plot(points);"})).content
        assert "Figure" in text.text and "kernel is new" not in text.text
        assert image.mime_type == "image/png" and base64.b64decode(image.data).startswith(b"\x89PNG")
