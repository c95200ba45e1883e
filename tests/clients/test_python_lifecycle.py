"""What the Python client promises when programs are cancelled, killed, or cut off from their server."""

import asyncio
import gc
import os
import select
import signal
import socket
import ssl
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import trustme
from conftest import BINARY, until
from holdover import AsyncHoldover, Holdover, errors

FOR_EVER = "touch begun; exec sleep 600"
BEGUN = "until [ -e begun ]; do sleep 0.01; done"


def program(environment, text):
    # A shell's background job inherits an ignored SIGINT, and Python then leaves it so.
    text = f"import signal; signal.signal(signal.SIGINT, signal.default_int_handler)\n{text}"
    return subprocess.Popen(
        [sys.executable, "-uc", text], env=environment, stdout=subprocess.PIPE, text=True, start_new_session=True
    )


def saved(environment, path):
    return subprocess.check_output([BINARY, "cat", f"a:/workspace/{path}"], env=environment, text=True)


def children(pid):
    return [
        int(child) for task in Path(f"/proc/{pid}/task").iterdir() for child in (task / "children").read_text().split()
    ]


def test_a_hold_writes_after_the_release_from_any_thread(holdover):
    with holdover.lease("a") as lease:
        hold, failing, go = lease.hold("memory"), lease.hold("failing"), threading.Event()
        lease.hold("forgotten")
        task = lease.spawn("spawned", lambda hold: go.wait() and hold.write("spawned", "yes"))
    assert not hold.wanted(timeout=0) and hold.status().remaining_ms > 0

    def flush():
        with hold:
            assert hold.wanted()
            hold.write("MEMORY.md", "late")
        go.set()

    threading.Thread(target=flush).start()
    with pytest.raises(ZeroDivisionError), failing:
        _ = 1 / 0
    assert holdover.exec("a", "cat MEMORY.md spawned").stdout == "lateyes"
    receipt = lease.receipt()
    assert (sorted(receipt.unfinished_holds), receipt.forced) == (["failing", "forgotten"], False)
    assert task.result() is None and hold.ended()
    with pytest.raises(errors.LeaseEnded):
        lease.exec("true")


def test_a_lease_is_renewed_until_it_is_released_or_forgotten(holdover):
    lease = holdover.lease("a", ttl=4.5)
    # Nothing but renewals can keep it for this long.
    with pytest.raises(errors.ScopeBusy):
        holdover.lease("a", wait=10)
    lease.write("file", "kept")
    lease.discard()
    lease = holdover.lease("a")
    assert lease.list() == []
    del lease
    gc.collect()
    holdover.lease("a", wait=60).release()


async def test_cancelling_a_task_kills_its_command_and_releases(aholdover):
    leases = asyncio.Queue()

    async def turn():
        async with aholdover.lease("a") as lease:
            leases.put_nowait(lease)
            await lease.exec(FOR_EVER)

    task = asyncio.create_task(turn())
    lease = await leases.get()
    await lease.exec(BEGUN)
    queued = [asyncio.create_task(call) for call in (aholdover.lease("a"), aholdover.exec("a", "touch never"))]
    while (await aholdover.status("a")).waiting < 2:
        pass
    for cancelled in [*queued, task]:
        cancelled.cancel()
        await asyncio.wait([cancelled])
        while cancelled is queued[1] and (await aholdover.status("a")).waiting:
            pass
    assert (await aholdover.exec("a", "ls; pidof sleep")).stdout == "begun\n"
    assert not (await lease.receipt()).forced

    # Wherever an acquire is cancelled, the scope is free again.
    for steps in range(40):
        task = asyncio.create_task(aholdover.lease("a"))
        for _ in range(steps * 5):
            await asyncio.sleep(0)
        if not task.cancel():
            await task.result().release()
    await (await aholdover.lease("a", wait=60)).release()


async def test_nothing_that_is_cancelled_under_a_hold_delays_the_save(aholdover):
    async with aholdover.lease("a") as lease:
        async with lease.hold("timed") as hold:
            command = asyncio.create_task(hold.exec(FOR_EVER))
            await hold.exec(BEGUN)
            command.cancel()
        never_run = await lease.spawn("never run", lambda hold: hold.exec("true"))
        never_run.cancel()
        for steps in range(1, 30):
            taking = asyncio.create_task(lease.hold("cancelled"))
            for _ in range(steps):
                await asyncio.sleep(0)
            if not taking.cancel():
                await taking.result().done()
    assert not (await lease.receipt()).forced


def test_closing_stops_open_streams_and_queued_acquires(serve, configure):
    url = serve()
    other = Holdover(url, "test")
    with Holdover(url, "test") as holdover, ThreadPoolExecutor() as threads:
        lease, stream = holdover.lease("a"), holdover.stream("b", "sleep 600")
        queued = threads.submit(holdover.lease, "a")
        until(lambda: other.status("a").waiting)
        holdover.close()
        assert isinstance(queued.exception(), errors.HoldoverError) and lease and stream
    assert other.exec("a", "true", wait=20).success and other.exec("b", "true", wait=20).success


def test_a_private_server_that_is_killed_is_replaced(holdover):
    holdover.lease("a").write("file", "kept")
    (server,) = [pid for pid in children(os.getpid()) if Path(f"/proc/{pid}/comm").read_text() == "holdover\n"]
    os.kill(server, signal.SIGKILL)
    assert holdover.exec("a", "cat file").stdout == "kept"


@pytest.mark.parametrize("shared", [False, True])
def test_ctrl_c_releases(environment, serve, shared):
    url = shared and serve()
    running = program(
        environment,
        f"""
import holdover, threading
with holdover.Holdover() as client, client.lease("a") as lease:
    unused = lease.hold("unused")
    threading.Thread(target=lambda: print(lease.exec({BEGUN!r}).exit_code)).start()
    lease.write("file", "kept")
    try:
        lease.exec({FOR_EVER!r})
    finally:
        lease.append("file", " and more")
""",
    )
    assert running.stdout.readline() == "0\n"
    os.killpg(running.pid, signal.SIGINT)
    assert running.wait(25) == -signal.SIGINT
    if url:
        assert Holdover(url, "test").exec("a", "pidof sleep", wait=20).stdout == ""
    assert saved(environment, "file") == "kept and more"


def test_a_private_server_ends_with_a_killed_program_and_loses_nothing(environment):
    # With these limits, only a server that gives up at once passes.
    environment |= {"HOLDOVER_SHUTDOWN_TIMEOUT": "20m", "HOLDOVER_SANDBOX__MAX_DEFER": "20m"}
    running = program(
        environment,
        f"""
import holdover, os, threading, time
client = holdover.Holdover()
lease = client.lease("a")
hold = lease.hold("memory")
lease.write("file", "kept")
if not os.fork():
    time.sleep(600)
threading.Thread(target=hold.exec, args=[{FOR_EVER!r}]).start()
threading.Thread(target=client.exec, args=["b", "sleep 600"]).start()
print(lease.exec({BEGUN!r}).exit_code)
time.sleep(600)
""",
    )
    assert running.stdout.readline() == "0\n"
    (server,) = [pid for pid in children(running.pid) if Path(f"/proc/{pid}/comm").read_text() == "holdover\n"]
    ending = os.pidfd_open(server)
    running.kill()
    try:
        assert select.select([ending], [], [], 120)[0]
    finally:
        os.killpg(running.pid, signal.SIGKILL)
    assert saved(environment, "file") == "kept"


def test_a_program_that_never_closes_still_saves(environment):
    text = "import holdover, time; lease = holdover.Holdover().lease('a')\n"
    text += "lease.spawn('late', lambda hold: time.sleep(0.2) or hold.write('file', 'kept'))"
    assert program(environment, text).wait() == 0
    assert saved(environment, "file") == "kept"


async def test_closing_waits_for_background_writes(environment, configure):
    async def write_late(hold):
        await closing.wait()
        await hold.append("file", "late ")

    async def write_by_hand(hold):
        async with hold:
            await hold.wanted(timeout=0.3)
            await hold.append("file", "by hand")

    holdover, closing = AsyncHoldover(), asyncio.Event()
    async with holdover, holdover.lease("a") as lease:
        await lease.spawn("late", write_late)
        task = asyncio.create_task(write_by_hand(await lease.hold("by hand")))
        closing.set()
    await task
    assert sorted(saved(environment, "file").split()) == ["by", "hand", "late"]
    with pytest.raises(errors.Closed):
        await holdover.scopes()


def test_it_finds_its_server_as_the_command_line_does(environment, configure, serve, tmp_path, monkeypatch):
    with pytest.raises(errors.InvalidSettings, match="missing.toml"):
        Holdover(config="missing.toml").scopes()
    with pytest.raises(errors.InvalidSettings, match="URL"):
        Holdover("127.0.0.1:7878", "test").scopes()
    with pytest.raises(errors.InvalidSettings, match="token"):
        Holdover("http://127.0.0.1:1", "a\r\nb").scopes()
    monkeypatch.setenv("DOCKER_HOST", f"unix://{tmp_path}/none")
    with pytest.raises(errors.EngineUnavailable):
        Holdover().lease("a")

    url = serve()
    with pytest.raises(errors.Unauthorized):
        Holdover(url, "wrong").scopes()
    # This process has no engine, so these can only be the server's.
    with Holdover() as holdover:
        assert holdover.exec("a", "true").success
    configure(URL=url + "/", DATA_DIR=str(tmp_path / "other"))
    assert Holdover().status("a").snapshot == 1


class Proxy:
    """Passes connections on, and can lose answers."""

    def __init__(self, url, tls=None):
        self.listener, self.to_lose, self.tls = socket.create_server(("127.0.0.1", 0)), 0, tls
        self.url = f"{'https' if tls else 'http'}://localhost:{self.listener.getsockname()[1]}"
        self.upstream = int(url.rsplit(":", 1)[1])
        threading.Thread(target=asyncio.run, args=[self.run()], daemon=True).start()

    async def run(self):
        await (await asyncio.start_server(self.serve, sock=self.listener, ssl=self.tls)).serve_forever()

    async def serve(self, from_client, to_client):
        async def copy(reader, writer):
            while data := await reader.read(1 << 16):
                if writer is to_client and self.to_lose:
                    self.to_lose -= 1
                    break
                writer.write(data)
                await writer.drain()
            writer.close()

        from_server, to_server = await asyncio.open_connection("127.0.0.1", self.upstream)
        await asyncio.gather(copy(from_client, to_server), copy(from_server, to_client), return_exceptions=True)


def test_a_lost_answer_is_asked_for_again_and_nothing_runs_twice(serve):
    proxy = Proxy(serve())
    with Holdover(proxy.url, "test") as holdover:
        proxy.to_lose = 2
        with holdover.lease("a", wait=30) as lease:
            proxy.to_lose = 2
            assert lease.exec("echo once >> file; echo answer").stdout == "answer\n"
            proxy.to_lose = 1
            with pytest.raises(errors.ConnectionFailed):
                lease.append("file", "appended\n")
            proxy.to_lose = 1
        proxy.to_lose = 1
        assert holdover.exec("a", "echo turn >> file; cat file").stdout == "once\nappended\nturn\n"


async def test_tls_is_verified(serve, tmp_path, monkeypatch):
    authority, tls = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("localhost").configure_cert(tls)
    proxy, content = Proxy(serve(), tls), os.urandom(8 << 20)
    with pytest.raises(errors.ConnectionFailed, match="CERTIFICATE_VERIFY_FAILED"):
        Holdover(proxy.url, "test").scopes()
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "ca.pem"))
    async with AsyncHoldover(proxy.url, "test") as holdover, holdover.lease("a") as lease:
        await lease.write("file", content)
        assert await lease.read("file") == content
    assert Holdover(proxy.url, "test").exec("a", "wc -c < file").stdout == f"{len(content)}\n"
