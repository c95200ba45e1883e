"""Measures Holdover beside openai-agents and swe-rex, in one run. Start it with benches/peers."""

import asyncio
import io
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

from agents import set_tracing_disabled
from agents.sandbox.sandboxes.docker import DockerSandboxClient, DockerSandboxClientOptions
from agents.sandbox.snapshot import LocalSnapshotSpec
from docker.client import from_env
from holdover import AsyncHoldover
from matplotlib import pyplot
from swerex.runtime.abstract import Command, ReadFileRequest, WriteFileRequest
from swerex.runtime.remote import RemoteRuntime

IMAGE = "holdover-test-debian"
APPEND = "echo one more line >> transcript.jsonl"
KIB = "x" * 1024

JUPYTER_CLIENT = """
import statistics, time
from jupyter_client.manager import start_new_kernel
manager, client = start_new_kernel()
def once():
    started = time.perf_counter()
    client.execute_interactive("1 + 1", output_hook=lambda message: None)
    return time.perf_counter() - started
print(statistics.median([once() for _ in range(500)]))
manager.shutdown_kernel(now=True)
"""

LARGE_FILE = """
import time, holdover
with holdover.Holdover() as client, client.lease("large") as lease:
    started = time.perf_counter()
    lease.write("large", open("large", "rb"))
    written = time.perf_counter()
    assert sum(map(len, lease.open("large"))) == 1 << 30
    print(f"1 GiB in {written - started:.1f} s, and out in {time.perf_counter() - written:.1f} s.", end=" ")
    lease.discard()
print("The client's peak:", int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]) >> 10, "MiB")
"""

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


async def our_turn(ours: AsyncHoldover, scope: str) -> int:
    async with ours.lease(scope) as lease:
        for command in (APPEND, "true"):
            assert (await lease.exec(command)).success
        return (await lease.receipt()).bytes_written


@asynccontextmanager
async def holdover(folder: Path) -> AsyncIterator[AsyncHoldover]:
    """The Python client, on its private server."""
    config = folder.with_suffix(".toml")
    config.write_text(f"""
        sandbox.image = "{IMAGE}"
        [templates.cells]
        image = "holdover-test-python"
        mounts = [{{ from = "{Path(sys.prefix).with_name("kernels")}", to = "/kernels" }}]
        env = {{ PYTHONPATH = "/kernels", JUPYTER_PATH = "/kernels/share/jupyter" }}
    """)
    try:
        async with AsyncHoldover(config=config, data_dir=folder) as client:
            yield client
    finally:
        forget(folder)


def store_of(folder: Path) -> str:
    with sqlite3.connect(folder / "catalog.db") as catalog:
        return str(catalog.execute("SELECT value FROM meta WHERE key = 'store_id'").fetchone()[0])


def forget(folder: Path) -> None:
    """Removes the guest's volume and the image's tag, which a store keeps between runs."""
    store = store_of(folder)
    for volume in shell("docker", "volume", "ls", "-q", "--filter", f"label=holdover.store={store}").split():
        shell("docker", "volume", "rm", volume)
    for tag in shell("docker", "images", "--format", "{{.Repository}}:{{.Tag}}", f"holdover-{store[:12]}").split():
        shell("docker", "image", "rm", tag)


async def openai_agents(tar: bytes, folder: Path, rounds: int) -> tuple[float, float, int]:
    """A warm turn, the container's removal with a turn in a new one, and the bytes that a turn stores."""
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

    async def turn_in_a_new_container() -> None:
        await client.delete(session)
        await resumed_turn()

    try:
        await session.start()
        await session.hydrate_workspace(io.BytesIO(tar))
        await session.stop()
        warm = await typical(rounds, resumed_turn)
        cold = statistics.median([await seconds(turn_in_a_new_container) for _ in range(rounds)])
        return warm, cold, max(file.stat().st_size for file in folder.iterdir())
    finally:
        await client.delete(session)


async def turns(ours: AsyncHoldover, workspace: bytes, folder: Path) -> list[Row]:
    small = io.BytesIO()
    with tarfile.open(fileobj=small, mode="w") as archive:
        for name in ["transcript.jsonl", *map(str, range(9))]:
            entry = tarfile.TarInfo(name)
            entry.size = len(KIB)
            archive.addfile(entry, io.BytesIO(KIB.encode()))
    real = io.BytesIO()
    with tarfile.open(fileobj=real, mode="w") as archive:
        archive.add(sysconfig.get_path("purelib"), "site-packages")
        print(f"The real tree has {len(archive.getmembers()):,} entries, and its tar {real.tell():,} bytes.")

    rows = []
    for scope, tar, rounds, warm_target, cold_target in (
        ("10 small files", small.getvalue(), 7, 30, None),
        ("M", workspace, 3, 100, 8),
        ("a real tree", real.getvalue(), 1, 1000, 12),
    ):
        warm, cold, stored = await openai_agents(tar, folder / scope, rounds)
        our_warm, our_cold, our_stored = await our_turns(ours, scope, tar)
        print(f"Bytes stored for a one-line turn on {scope}: openai-agents {stored:,}, Holdover {our_stored:,}")
        rows.append(Row(f"warm turn on {scope}", "openai-agents", warm_target, warm, our_warm))
        if cold_target:
            rows.append(
                Row(f"removal and a turn in a new container, on {scope}", "openai-agents", cold_target, cold, our_cold)
            )
    return rows


async def our_turns(ours: AsyncHoldover, scope: str, tar: bytes) -> tuple[float, float, int]:
    """The same three figures as for openai-agents."""

    async def turn_in_a_new_container() -> None:
        await ours.stop(scope)
        await our_turn(ours, scope)

    await ours.import_tar(scope, tar)
    await our_turn(ours, scope)
    os.sync()
    warm, stored, cold = await typical(50, lambda: our_turn(ours, scope)), await our_turn(ours, scope), []
    for _ in range(3):
        os.sync()
        cold.append(await seconds(turn_in_a_new_container))
    await ours.delete(scope)
    return warm, statistics.median(cold), stored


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


async def side_by_side(count: int, theirs: Work, ours: Work) -> tuple[float, float]:
    """Their median and ours, from runs that alternate in batches, so that both meet the same machine."""
    batches = [(await typical(count // 10, theirs), await typical(count // 10, ours)) for _ in range(10)]
    return statistics.median(batch[0] for batch in batches), statistics.median(batch[1] for batch in batches)


async def calls(ours: AsyncHoldover) -> list[Row]:
    path = "/workspace/file"
    async with swe_rex() as rex, ours.lease("calls") as lease:
        pairs: list[tuple[str, float, Work, Work]] = [
            ("exec", 2.5, lambda: rex.execute(Command(command="true", shell=True)), lambda: lease.exec("true")),
            (
                "1 KiB write",
                3,
                lambda: rex.write_file(WriteFileRequest(path=path, content=KIB)),
                lambda: lease.write(path, KIB),
            ),
            ("1 KiB read", 3, lambda: rex.read_file(ReadFileRequest(path=path)), lambda: lease.read(path)),
        ]
        return [Row(name, "swe-rex", target, *await side_by_side(1000, *both)) for name, target, *both in pairs]


async def cell(ours: AsyncHoldover) -> Row:
    async with ours.lease("cells", template="cells") as lease:
        theirs = float((await lease.exec(["python3", "-c", JUPYTER_CLIENT])).stdout)
        our = await typical(500, lambda: lease.run_code("1 + 1"))
        assert (await lease.run_code("1 + 1")).results == [{"text/plain": "2"}]
    return Row("a cell of 1 + 1", "jupyter_client", 0.67, theirs, our)


def large_file(folder: Path) -> None:
    """In a process of its own, so that the peak is the client's alone."""
    with open(folder / "large", "wb") as large:
        large.writelines(os.urandom(1 << 20) for _ in range(1024))
    env = os.environ | {"HOLDOVER_DATA_DIR": str(folder / "data"), "HOLDOVER_SANDBOX__IMAGE": IMAGE}
    subprocess.run([sys.executable, "-c", LARGE_FILE], cwd=folder, env=env, check=True)
    forget(folder / "data")


def millis(time: float) -> str:
    return f"{time * 1000:,.{2 if time < 0.01 else 1 if time < 0.1 else 0}f} ms"


def draw(rows: list[Row], path: str) -> None:
    pyplot.rcParams["svg.fonttype"] = "none"
    figure, axes = pyplot.subplots(figsize=(9, 5), layout="constrained")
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


async def main(workspace: str = "", chart: str = "") -> None:
    """Without a workspace, only the calls are measured."""
    set_tracing_disabled(True)
    with tempfile.TemporaryDirectory() as scratch:
        async with holdover(Path(scratch, "data")) as ours:
            rows = await turns(ours, Path(workspace).read_bytes(), Path(scratch)) if workspace else []
            rows += [*await calls(ours), await cell(ours)]
        large_file(Path(scratch))
    print("| Measure | Holdover | Peer | Ratio | Target | Met |\n| --- | --- | --- | --- | --- | --- |")
    for row in rows:
        ratio = row.theirs / row.ours
        cells = [
            row.measure,
            millis(row.ours),
            f"{row.peer}: {millis(row.theirs)}",
            f"{ratio:.1f}× as fast",
            f"{row.target}×",
        ]
        print(f"| {' | '.join(cells)} | {'yes' if ratio >= row.target else 'NO'} |")
    if chart:
        draw(rows, chart)


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:3]))
