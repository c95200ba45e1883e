"""Measures Holdover beside openai-agents and swe-rex, in one run. Start it with benches/peers."""

import asyncio
import io
import json
import os
import secrets
import sqlite3
import statistics
import subprocess
import sys
import sysconfig
import tarfile
import tempfile
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import aiohttp
from agents import set_tracing_disabled
from agents.sandbox.sandboxes.docker import DockerSandboxClient, DockerSandboxClientOptions
from agents.sandbox.snapshot import LocalSnapshotSpec
from docker.client import from_env
from matplotlib import pyplot
from swerex.runtime.abstract import Command, ReadFileRequest, WriteFileRequest
from swerex.runtime.remote import RemoteRuntime

IMAGE = "holdover-test-debian"
APPEND = "echo one more line >> transcript.jsonl"
KIB = "x" * 1024

Work = Callable[[], Awaitable[object]]


@dataclass
class Row:
    measure: str
    peer: str
    target: float
    theirs: float
    ours: float


async def seconds(work: Work) -> float:
    started = time.perf_counter()
    await work()
    return time.perf_counter() - started


async def typical(count: int, work: Work) -> float:
    """The median of `count` runs, after one that is not counted."""
    await work()
    return statistics.median([await seconds(work) for _ in range(count)])


def shell(*argv: str) -> str:
    return subprocess.run(argv, check=True, capture_output=True, text=True).stdout.strip()


class Holdover:
    def __init__(self, url: str, token: str) -> None:
        self.url = url
        self.headers = {"Authorization": f"Bearer {token}"}

    async def call(self, method: str, path: str, **body: Any) -> Any:
        # A new session and connection for each request, exactly as swe-rex's own client has it.
        connector = aiohttp.TCPConnector(force_close=True)
        async with (
            aiohttp.ClientSession(connector=connector, raise_for_status=True) as session,
            session.request(method, self.url + path, headers=self.headers, **body) as answer,
        ):
            return await (answer.json() if answer.content_type == "application/json" else answer.read())

    async def acquire(self, scope: str) -> str:
        return f"/v1/leases/{(await self.call('POST', '/v1/leases', json={'scope': scope}))['id']}"

    async def turn(self, scope: str) -> int:
        lease = await self.acquire(scope)
        for command in (APPEND, "true"):
            assert (await self.call("POST", f"{lease}/exec", json={"command": command}))["exit_code"] == 0
        return int((await self.call("POST", f"{lease}/release?wait=true"))["bytes_written"])


@asynccontextmanager
async def holdover(binary: str, folder: Path) -> AsyncIterator[Holdover]:
    token = secrets.token_hex()
    settings = {"DATA_DIR": str(folder), "TOKEN": token, "SANDBOX__IMAGE": IMAGE, "SANDBOX__POOL": "0"}
    env = os.environ | {f"HOLDOVER_{name}": value for name, value in settings.items()}
    server = await asyncio.create_subprocess_exec(binary, "serve", "--listen", "127.0.0.1:0", "--log", "off", env=env)
    try:
        advertisement = folder / "server.json"
        while server.returncode is None and not (advertisement.exists() and advertisement.read_text()):
            await asyncio.sleep(0.05)
        yield Holdover(json.loads(advertisement.read_text())["url"], token)
    finally:
        server.terminate()
        await server.wait()
        forget(folder)


def forget(folder: Path) -> None:
    """Removes the guest's volume and the image's tag, which a store keeps between runs."""
    with sqlite3.connect(folder / "catalog.db") as catalog:
        (store,) = catalog.execute("SELECT value FROM meta WHERE key = 'store_id'").fetchone()
    for volume in shell("docker", "volume", "ls", "-q", "--filter", f"label=holdover.store={store}").split():
        shell("docker", "volume", "rm", volume)
    for tag in shell("docker", "images", "--format", "{{.Repository}}:{{.Tag}}", f"holdover-{store[:12]}").split():
        shell("docker", "image", "rm", tag)


async def openai_agents(tar: bytes, folder: Path, rounds: int) -> tuple[float, float, int]:
    """A warm turn, a turn in a new container, and the bytes that a turn stores."""
    client = DockerSandboxClient(from_env())
    options = DockerSandboxClientOptions(image=IMAGE, network_mode="none")
    session = await client.create(snapshot=LocalSnapshotSpec(base_path=folder), options=options)

    async def turn() -> None:
        await session.start()
        for command in (APPEND, "true"):
            assert (await session.exec(command)).exit_code == 0
        await session.stop()

    async def resumed_turn() -> None:
        nonlocal session
        session = await client.resume(session.state)
        await turn()

    try:
        await session.start()
        await session.hydrate_workspace(io.BytesIO(tar))
        await session.stop()
        warm = await typical(rounds, resumed_turn)
        cold = []
        for _ in range(rounds):
            await client.delete(session)
            cold.append(await seconds(resumed_turn))
        return warm, statistics.median(cold), max(file.stat().st_size for file in folder.iterdir())
    finally:
        await client.delete(session)


async def turns(ours: Holdover, workspace: bytes, folder: Path) -> list[Row]:
    small = io.BytesIO()
    with tarfile.open(fileobj=small, mode="w") as archive:
        for name in ["transcript.jsonl", *map(str, range(9))]:
            entry = tarfile.TarInfo(name)
            entry.size = len(KIB)
            archive.addfile(entry, io.BytesIO(KIB.encode()))
    small_warm, _, _ = await openai_agents(small.getvalue(), folder / "small", 7)
    warm, cold, stored = await openai_agents(workspace, folder / "m", 3)

    for scope, tar in (("small", small.getvalue()), ("m", workspace)):
        await ours.call("POST", f"/v1/scopes/{scope}/import", data=io.BytesIO(tar))
        await ours.turn(scope)
    os.sync()
    our_small_warm = await typical(50, lambda: ours.turn("small"))
    our_warm = await typical(50, lambda: ours.turn("m"))
    print(f"Bytes stored for a one-line turn on M: openai-agents {stored:,}, Holdover {await ours.turn('m'):,}\n")
    our_cold = []
    for _ in range(5):
        await ours.call("POST", "/v1/scopes/m/stop")
        os.sync()
        our_cold.append(await seconds(lambda: ours.turn("m")))
    return [
        Row("warm turn on M", "openai-agents", 100, warm, our_warm),
        Row("turn on M in a new container", "openai-agents", 8, cold, statistics.median(our_cold)),
        Row("warm turn on 10 small files", "openai-agents", 30, small_warm, our_small_warm),
    ]


@asynccontextmanager
async def swe_rex() -> AsyncIterator[RemoteRuntime]:
    """Its server, in a container of the same image, from this environment's own packages."""
    token = secrets.token_hex()
    packages = ["-v", f"{sysconfig.get_path('purelib')}:/packages:ro", "-e", "PYTHONPATH=/packages"]
    serve = ["python3", "-m", "swerex", "--auth-token", token]
    container = shell("docker", "run", "-d", "-p", "127.0.0.1::8000", "-v", "/workspace", *packages, IMAGE, *serve)
    try:
        port = int(shell("docker", "port", container, "8000").rsplit(":", 1)[1])
        runtime = RemoteRuntime(auth_token=token, host="http://127.0.0.1", port=port)
        await runtime.wait_until_alive()
        yield runtime
    finally:
        shell("docker", "rm", "-fv", container)


async def calls(ours: Holdover) -> list[Row]:
    lease, path = await ours.acquire("calls"), "/workspace/file"
    file = f"{lease}/files?path={path}"
    async with swe_rex() as rex:
        pairs: list[tuple[str, float, Work, Work]] = [
            (
                "exec over HTTP",
                2.5,
                lambda: rex.execute(Command(command="true", shell=True)),
                lambda: ours.call("POST", f"{lease}/exec", json={"command": "true"}),
            ),
            (
                "1 KiB write over HTTP",
                3,
                lambda: rex.write_file(WriteFileRequest(path=path, content=KIB)),
                lambda: ours.call("PUT", file, data=KIB),
            ),
            (
                "1 KiB read over HTTP",
                3,
                lambda: rex.read_file(ReadFileRequest(path=path)),
                lambda: ours.call("GET", file),
            ),
        ]
        rows = [
            Row(name, "swe-rex", target, await typical(500, theirs), await typical(500, our))
            for name, target, theirs, our in pairs
        ]
    await ours.call("POST", f"{lease}/release?wait=true")
    return rows


def millis(time: float) -> str:
    return f"{time * 1000:,.{2 if time < 0.01 else 1 if time < 0.1 else 0}f} ms"


def draw(rows: list[Row], path: str) -> None:
    pyplot.rcParams["svg.fonttype"] = "none"
    figure, axes = pyplot.subplots(figsize=(8, 4), layout="constrained")
    peers = axes.barh(
        [place - 0.2 for place in range(len(rows))], [row.theirs * 1000 for row in rows], 0.38, color="#a8adb5"
    )
    axes.bar_label(peers, [f"{row.peer}  {millis(row.theirs)}" for row in rows], padding=4, fontsize=9)
    ours = axes.barh(
        [place + 0.2 for place in range(len(rows))], [row.ours * 1000 for row in rows], 0.38, color="#1f6feb"
    )
    axes.bar_label(ours, [f"Holdover  {millis(row.ours)}" for row in rows], padding=4, fontsize=9)
    axes.set_yticks(range(len(rows)), [row.measure for row in rows])
    axes.set(xscale="log", xlim=(0.1, 2e6), xlabel="median time in ms, on a log scale; shorter is better")
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, metadata={"Date": None}, bbox_inches="tight", pad_inches=0.25)


async def main(binary: str, workspace: str, chart: str) -> None:
    set_tracing_disabled(True)
    with tempfile.TemporaryDirectory() as scratch:
        async with holdover(binary, Path(scratch, "data")) as ours:
            rows = await turns(ours, Path(workspace).read_bytes(), Path(scratch)) + await calls(ours)
    print("| Measure | Holdover | Peer | Ratio | Target | Met |\n| --- | --- | --- | --- | --- | --- |")
    for row in rows:
        ratio = row.theirs / row.ours
        cells = [
            row.measure,
            millis(row.ours),
            f"{row.peer}: {millis(row.theirs)}",
            f"{ratio:.1f}× faster",
            f"{row.target}×",
        ]
        print(f"| {' | '.join(cells)} | {'yes' if ratio >= row.target else 'NO'} |")
    draw(rows, chart)


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:4]))
