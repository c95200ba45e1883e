"""E2B's own SDKs, set up by `holdover e2b env`. scripts/test-clients runs this on 2.31 and on the newest."""

import asyncio
import inspect
import io
import os
import shlex
import subprocess
import urllib.error
import urllib.request
from importlib.metadata import version

import e2b
import e2b_code_interpreter
import pytest
from conftest import BINARY

IS_OLDEST = version("e2b") == "2.31.0"


@pytest.fixture(autouse=True)
def server(kernels, serve, environment, monkeypatch):
    assert IS_OLDEST != ("NEWEST_E2B" in os.environ), "the wrong SDK is on the path"
    serve(SANDBOX__USER="agent")
    variables = subprocess.check_output([BINARY, "e2b", "env"], env=environment, text=True)
    for line in variables.splitlines():
        monkeypatch.setenv(*shlex.split(line)[1].split("=", 1))


async def done(call):
    """One test serves the blocking SDK and the asynchronous one."""
    return await call if inspect.isawaitable(call) else call


async def until(holds):
    async with asyncio.timeout(120):
        while not await done(holds()):
            await asyncio.sleep(0.01)


@pytest.fixture(params=["Sandbox", "AsyncSandbox"])
def kind(request):
    return getattr(e2b_code_interpreter, request.param)


@pytest.fixture
async def sandbox(kind):
    made = await done(kind.create(envs={"WORD": "shared"}, metadata={"for": "a test & more"}))
    yield made
    await done(made.kill())


async def test_commands_and_terminals(sandbox):
    commands = sandbox.commands
    result = await done(commands.run("echo $WORD $OWN $USER $PWD; echo err >&2", envs={"OWN": "own"}))
    assert (result.stdout, result.stderr) == ("shared own agent /home/agent\n", "err\n")
    assert (await done(commands.run("id -u; pwd", user="root"))).stdout == "0\n/root\n"
    assert len((await done(commands.run("head -c 5000000 /dev/zero"))).stdout) == 5_000_000
    with pytest.raises(e2b.CommandExitException) as failed:
        await done(commands.run("exit 3"))
    assert failed.value.exit_code == 3
    with pytest.raises(e2b.InvalidArgumentException, match="missing"):
        await done(commands.run("true", cwd="missing"))
    with pytest.raises(e2b.TimeoutException):
        await done(commands.run("sleep 600", timeout=0.2))

    async def none_runs():
        return not await done(commands.list())

    await until(none_runs)
    cat = await done(commands.run("read first; cat", background=True, stdin=True))
    await done(cat.disconnect())
    again = await done(commands.connect(cat.pid))
    await done(commands.send_stdin(cat.pid, "dropped\nkept"))
    if hasattr(commands, "stream_input") and isinstance(sandbox, e2b.Sandbox):
        commands.stream_input(cat.pid, iter([b" and", b" streamed"]))
    else:
        await done(commands.send_stdin(cat.pid, " and streamed"))
    await done(commands.close_stdin(cat.pid))
    assert (await done(again.wait())).stdout == "kept and streamed"
    sleep = await done(commands.run("sleep 600", background=True))
    assert [await done(commands.kill(sleep.pid)) for _ in range(2)] == [True, False]

    screen = bytearray()
    is_async = isinstance(sandbox, e2b.AsyncSandbox)
    options = {"on_data": screen.extend} if is_async else {}
    terminal = await done(sandbox.pty.create(e2b.PtySize(rows=24, cols=80), **options))
    await done(sandbox.pty.resize(terminal.pid, e2b.PtySize(rows=31, cols=101)))
    await done(sandbox.pty.send_stdin(terminal.pid, b"stty size; exit\n"))
    await done(terminal.wait(**{} if is_async else {"on_pty": screen.extend}))
    assert b"31 101" in screen

    running = await done(commands.run("sleep 600", background=True))
    await done(sandbox.kill())
    with pytest.raises(e2b.SandboxException, match="was killed"):
        await done(running.wait())


async def test_files_watches_and_signed_urls(sandbox):
    files, events, odd = sandbox.files, [], 'tree/é "quoted" \\ 100%.txt'
    assert [await done(files.make_dir("tree")) for _ in range(2)] == [True, False]
    if isinstance(sandbox, e2b.AsyncSandbox):
        watch = await files.watch_dir("tree", events.append, recursive=True, include_entry=True)
    else:
        watch = files.watch_dir("tree", recursive=True, include_entry=True)
    await done(files.write_files([{"path": odd, "data": "one"}, {"path": "~/tree/deep/two", "data": b"\0\xff"}]))
    if isinstance(sandbox, e2b.Sandbox):
        events += watch.get_new_events()
    await until(lambda: any((it.name, it.type.value) == ("deep/two", "write") and it.entry.size == 2 for it in events))
    await done(watch.stop())

    assert await done(files.read(odd)) == "one"
    large = os.urandom(3 << 20)
    await done(files.write("tree/large", io.BytesIO(large), gzip=True, metadata={"made": "here"}))
    assert await done(files.read("/home/agent/tree/large", format="bytes")) == large
    moved = await done(files.rename("tree/large", "tree/deep/large"))
    assert (moved.owner, moved.permissions, moved.metadata) == ("agent", "-rw-r--r--", {"made": "here"})
    await done(sandbox.commands.run("ln -s deep/two tree/link"))
    assert (await done(files.get_info("tree/link"))).symlink_target == "/home/agent/tree/deep/two"
    listed = [entry.path.removeprefix("/home/agent/") for entry in await done(files.list("tree", depth=2))]
    assert listed == ["tree/deep", "tree/deep/large", "tree/deep/two", "tree/link", odd]
    with pytest.raises(e2b.SandboxException, match="denied"):
        await done(files.write("/etc/mine", "text"))
    await done(files.write("/etc/mine", "text", user="root"))
    assert "Name:" in await done(files.read("/proc/self/status"))
    await done(files.remove("tree"))
    with pytest.raises(e2b.FileNotFoundException):
        await done(files.read(odd))

    fetch = urllib.request.build_opener(urllib.request.ProxyHandler({})).open
    fetch(sandbox.upload_url("signed", use_signature_expiration=600), b"sent")
    link = sandbox.download_url("signed")
    assert fetch(link).read() == b"sent"
    expired = sandbox.download_url("signed", use_signature_expiration=-5)
    for refused in [(expired,), (link.replace("signed", "/etc/mine"),), (link + "&username=root",), (link, b"over")]:
        with pytest.raises(urllib.error.HTTPError, match="401"):
            fetch(*refused)


async def test_pause_snapshots_lists_and_metrics(kind, sandbox):
    await done(sandbox.files.write("file", "first"))
    cat = await done(sandbox.commands.run("cat", background=True, stdin=True))
    await done(sandbox.pause())
    assert not await done(sandbox.is_running())
    snapshot = await done(sandbox.create_snapshot(name="golden"))
    copy = await done(kind.create(snapshot.snapshot_id))

    async def listed(**query):
        pages, found = kind.list(query=e2b.SandboxQuery(**query), limit=1), []
        while pages.has_next:
            found += [info.sandbox_id for info in await done(pages.next_items())]
        return found

    assert await listed() == [copy.sandbox_id, sandbox.sandbox_id]
    assert await listed(metadata={"for": "a test & more"}) == await listed(state=[e2b.SandboxState.PAUSED])
    assert await listed(state=[e2b.SandboxState.RUNNING]) == [copy.sandbox_id]

    resumed = await done(kind.connect(sandbox.sandbox_id))
    assert [process.pid for process in await done(resumed.commands.list())] == [cat.pid]
    await done(cat.kill())
    await done(resumed.files.write("file", "second"))
    if not IS_OLDEST:
        (fork,) = await done(resumed.fork())
        assert await done(fork.files.read("file")) == "second"
    (sample,) = await done(resumed.get_metrics())
    assert 0 < sample.mem_used < sample.mem_total and 0 < sample.disk_used < sample.disk_total
    await done(resumed.create_snapshot(name="golden"))
    assert [await done(resumed.kill()) for _ in range(2)] == [True, False]
    assert await done(copy.files.read("file")) == "first"
    assert await done((await done(kind.create("golden"))).files.read("file")) == "second"
    assert [await done(kind.delete_snapshot(snapshot.snapshot_id)) for _ in range(2)] == [True, False]
    assert copy.get_host(3000).startswith(f"3000-{copy.sandbox_id}.localhost:")


# The interpreter that goes with the oldest SDK speaks only HTTPS, to a host of its sandbox's own.
if not IS_OLDEST:

    async def test_the_code_interpreter(sandbox):
        run = await done(
            sandbox.run_code(
                "import os; x = 1; print(os.getcwd()); os.environ['WORD'] + os.environ['OWN']", envs={"OWN": "!"}
            )
        )
        assert (run.text, run.logs.stdout, run.execution_count) == ("shared!", ["/home/agent\n"], 1)
        svg = await done(sandbox.run_code("display({'image/svg+xml': '<svg/>', 'a/b': 1}, raw=True); x"))
        assert [(it.svg, it.extra, it.is_main_result) for it in svg.results] == [
            ("<svg/>", {"a/b": 1}, False),
            (None, {}, True),
        ]
        context = await done(sandbox.create_code_context(cwd="/tmp"))
        assert [it.cwd for it in await done(sandbox.list_code_contexts())] == ["/home/agent", "/tmp"]
        assert (await done(sandbox.run_code("x", context=context))).error.name == "NameError"
        await done(sandbox.remove_code_context(context))
        with pytest.raises(e2b.NotFoundException):
            await done(sandbox.run_code("x", context=context))
        with pytest.raises(e2b.SandboxException, match="no Jupyter kernel"):
            await done(sandbox.run_code("1", language="js"))


if IS_OLDEST:

    async def test_the_agents_sdks_client_resumes_its_sandbox():
        from agents import RunConfig, Runner
        from agents.extensions.sandbox.e2b import E2BSandboxClient, E2BSandboxClientOptions
        from agents.sandbox import SandboxRunConfig
        from test_openai_agents import scripted

        async def turn(session, command):
            async with session:
                config = RunConfig(sandbox=SandboxRunConfig(session=session))
                result = await Runner.run(scripted(command), "go", run_config=config)
            return next(item.output for item in result.new_items if item.type == "tool_call_output_item")

        client = E2BSandboxClient()
        first = await client.create(options=E2BSandboxClientOptions(sandbox_type="e2b", pause_on_exit=True))
        await turn(first, "echo remembered > notes")
        assert (await e2b.AsyncSandbox.get_info(first.state.sandbox_id)).state == e2b.SandboxState.PAUSED
        assert (await turn(await client.resume(first.state), "pwd; cat notes")).endswith("/workspace\nremembered\n")
