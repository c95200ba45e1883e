"""Measures Holdover through E2B's SDK, beside its own client and Docker. Start it with `benches/peers e2b`."""

import asyncio
import os
import shlex
import statistics
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from docker.client import from_env
from e2b import AsyncSandbox
from holdover import AsyncHoldover
from peers import IMAGE, KIB, Work, forget, millis, seconds, shell, side_by_side, store_of

# It keeps both cores busy, and makes about 30,000 files in new folders.
BUILD = """
for round in $(seq 20); do cp -r /usr/lib/python3.* /workspace/$round; python3 -m compileall -fq -j2 /workspace/$round; done
"""
IDLE_SANDBOXES, IDLE_SECONDS = 20, 20


@contextmanager
def server(folder: Path) -> Iterator[int]:
    """Points both clients at a new server, and gives its process id."""
    os.environ.update(HOLDOVER_DATA_DIR=str(folder), HOLDOVER_SANDBOX__IMAGE=IMAGE, HOLDOVER_SANDBOX__POOL="1")
    process = subprocess.Popen(["holdover", "serve", "--listen", "127.0.0.1:0"], stderr=subprocess.PIPE, text=True)
    try:
        assert process.stderr
        next(line for line in process.stderr if "listening" in line)
        subprocess.Popen(["cat"], stdin=process.stderr, stdout=subprocess.DEVNULL)
        for line in shell("holdover", "e2b", "env").splitlines():
            name, value = shlex.split(line)[1].split("=", 1)
            os.environ[name] = value
        yield process.pid
    finally:
        process.terminate()
        process.wait()
        forget(folder)


def cpu_seconds(pid: int) -> float:
    # Linux's id for the CPU clock of another process.
    return time.clock_gettime(~pid << 3 | 2)


def row(measure: str, ours: float, beside: str, theirs: float, most: float | None = None) -> None:
    verdict = f"at most {most}× | {'yes' if ours <= theirs * most else 'NO'}" if most else "|"
    print(f"| {measure} | {millis(ours)} | {beside}: {millis(theirs)} | {ours / theirs:.2f}× | {verdict} |", flush=True)


async def calls(client: AsyncHoldover, pid: int) -> None:
    async def cost(work: Work) -> float:
        before = cpu_seconds(pid)
        for _ in range(100):
            await work()
        return (cpu_seconds(pid) - before) / 100

    sandbox, path = await AsyncSandbox.create(), "/workspace/file"
    async with client.lease("calls") as lease:
        pairs: list[tuple[str, Work, Work]] = [
            ("a command", lambda: sandbox.commands.run("true"), lambda: lease.exec(["/bin/bash", "-l", "-c", "true"])),
            ("a 1 KiB write", lambda: sandbox.files.write(path, KIB), lambda: lease.write(path, KIB)),
        ]
        for name, e2b, own in pairs:
            costs = [(await cost(e2b), await cost(own)) for _ in range(15)]
            ours, theirs = map(statistics.median, zip(*costs, strict=True))
            row(f"the server's CPU time for {name}", ours, "Holdover's client", theirs, 1.3)
            ours, theirs = await side_by_side(500, e2b, own)
            row("the caller's wait for it", ours, "Holdover's client", theirs)
        await lease.discard()
    await sandbox.kill()


async def starts() -> None:
    docker, ours, theirs = from_env(), [], []
    for _ in range(15):
        # The pool has to fill again.
        await asyncio.sleep(1)
        started = time.perf_counter()
        sandbox = await AsyncSandbox.create()
        assert (await sandbox.commands.run("echo")).stdout
        ours.append(time.perf_counter() - started)
        await sandbox.kill()
        await asyncio.sleep(1)
        started = time.perf_counter()
        container = docker.containers.run(IMAGE, ["sleep", "600"], detach=True, network_mode="none")
        try:
            assert container.exec_run(["/bin/bash", "-l", "-c", "echo"]).output
            theirs.append(time.perf_counter() - started)
        finally:
            container.remove(force=True)
    beside = "Docker's create, start and exec"
    row("create to first output, from the pool", statistics.median(ours), beside, statistics.median(theirs), 0.2)


async def idling(client: AsyncHoldover, pid: int, folder: Path) -> None:
    async def cost(scopes: list[str]) -> float:
        """The CPU time of the server and of the guests, for a second of one sandbox."""
        await asyncio.sleep(5)
        containers = shell("docker", "ps", "-q", "--filter", f"label=holdover.store={store_of(folder)}").split()
        tables = [shell("docker", "top", container, "-o", "pid").split()[1:] for container in containers]
        pids = [pid, *(int(each) for table in tables for each in table)]
        heads, before = [await client.snapshots(scope) for scope in scopes], sum(map(cpu_seconds, pids))
        await asyncio.sleep(IDLE_SECONDS)
        used = sum(map(cpu_seconds, pids)) - before
        assert heads == [await client.snapshots(scope) for scope in scopes], "an idle sandbox was saved"
        return used / IDLE_SECONDS / len(scopes)

    scopes = [f"idle-{number}" for number in range(IDLE_SANDBOXES)]
    leases = [await client.lease(scope) for scope in scopes]
    theirs = await cost(scopes)
    for lease in leases:
        await lease.discard()
    sandboxes = [await AsyncSandbox.create() for _ in scopes]
    for sandbox in sandboxes:
        await sandbox.files.write("file", KIB)
    ours = await cost([f"e2b:{sandbox.sandbox_id}" for sandbox in sandboxes])
    for sandbox in sandboxes:
        await sandbox.kill()
    row("CPU time for each second of an idle sandbox", ours, "an idle lease", theirs)


async def builds(client: AsyncHoldover) -> None:
    async def saving() -> float:
        sandbox = await AsyncSandbox.create()
        took = await seconds(lambda: sandbox.commands.run(BUILD, timeout=0))
        assert await client.snapshots(f"e2b:{sandbox.sandbox_id}"), "the build was not saved"
        await sandbox.kill()
        return took

    async def not_saving() -> float:
        async with client.lease("build") as lease:
            took = await seconds(lambda: lease.exec(BUILD))
            await lease.discard()
        return took

    ours, theirs = map(statistics.median, zip(*[(await saving(), await not_saving()) for _ in range(3)], strict=True))
    row("a build, saved continuously", ours, "saved at its end", theirs, 1.1)


async def main() -> None:
    print("| Measure | E2B's SDK | Beside it | Ratio | Target | Met |\n| --- | --- | --- | --- | --- | --- |")
    with tempfile.TemporaryDirectory() as scratch, server(Path(scratch)) as pid:
        async with AsyncHoldover(url=os.environ["E2B_API_URL"], token=Path(scratch, "token").read_text()) as client:
            await calls(client, pid)
            await starts()
            await idling(client, pid, Path(scratch))
            await builds(client)


if __name__ == "__main__":
    asyncio.run(main())
