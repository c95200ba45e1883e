"""The Agents SDK's `SandboxAgent`, with a scripted model."""

import asyncio
import io
import json
import re
import subprocess
import tarfile
import uuid
from pathlib import Path

import pytest
from agents import RunConfig, Runner, set_tracing_disabled
from agents.sandbox import Manifest, SandboxAgent, SandboxRunConfig
from agents.sandbox.capabilities import Memory, Shell
from agents.sandbox.config import MemoryGenerateConfig
from agents.sandbox.entries import File
from agents.sandbox.errors import ExecTimeoutError, InvalidManifestPathError, WorkspaceReadNotFoundError
from agents.sandbox.snapshot import LocalSnapshotSpec
from agents.sandbox.types import User
from agents.testing import ModelStep, ScriptedModel, assistant_message, function_call
from conftest import BINARY, PYTHON
from holdover import AsyncHoldover, Holdover
from holdover.openai_agents import HoldoverSandboxClient, HoldoverSandboxClientOptions

set_tracing_disabled(True)


@pytest.fixture(autouse=True)
def image(configure, tmp_path, monkeypatch):
    configure(SANDBOX__IMAGE=PYTHON)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))


def scripted(*commands, last=None, **options):
    calls = [[function_call("exec_command", {"cmd": command}, call_id=uuid.uuid4().hex)] for command in commands]
    model = ScriptedModel([*calls, [last or assistant_message("done")]])
    return SandboxAgent(**{"name": "agent", "model": model, "capabilities": [Shell()]} | options)


async def run(client, agent, scope="a"):
    """What the agent's commands printed."""
    sandbox = SandboxRunConfig(client=client, options=scope and HoldoverSandboxClientOptions(scope=scope))
    result = await Runner.run(agent, "go", run_config=RunConfig(sandbox=sandbox))
    outputs = [item.output for item in result.new_items if item.type == "tool_call_output_item"]
    return [re.split("Output:\n", output)[-1] for output in outputs]


async def test_a_second_turn_sees_the_firsts_files(holdover, tmp_path):
    client = HoldoverSandboxClient(holdover)
    manifest = Manifest(entries={"notes": File(content=b"start\n")})
    await run(client, scripted("echo first >> notes", default_manifest=manifest))
    holdover.stop("a")
    manifest = Manifest(entries={"notes": File(content=b"start\n"), "added": File(content=b"new\n")})
    assert await run(client, scripted("cat notes added", default_manifest=manifest)) == ["start\nfirst\nnew\n"]
    assert await run(client, scripted("ls; touch mine"), scope=None) == [""]
    assert await run(client, scripted("ls"), scope=None) == [""]
    assert not list((tmp_path / "state").rglob("*.tar"))


async def test_runs_take_turns_and_the_agents_of_one_run_share_its_lease(aholdover):
    client = HoldoverSandboxClient(aholdover)
    count = "n=$(cat n 2>/dev/null || echo 0); sleep 0.1; echo $((n + 1)) > n"
    await asyncio.gather(*(run(client, scripted(count)) for _ in range(3)))
    second = scripted("cat n handed", name="second")
    first = scripted("echo over > handed", last=function_call("transfer_to_second", {}, call_id="h"), handoffs=[second])
    assert (await run(client, first))[-1] == "3\nover\n"
    assert (await aholdover.exec("a", "true", wait=60)).success


async def test_a_sessions_calls(aholdover, tmp_path):
    client = HoldoverSandboxClient(aholdover)
    manifest = Manifest(users=[User(name="guest")], entries={"secret": File(content=b"x", ephemeral=True)})
    async with await client.create(
        manifest=manifest, snapshot=LocalSnapshotSpec(base_path=tmp_path / "own")
    ) as session:
        await session.write(Path("file"), io.BytesIO(b"text"))
        assert (await session.exec("whoami; cat file", user="guest")).stdout == b"guest\ntext"
        await session.exec("ln -s /etc/passwd link")
        for path, error in (("missing", WorkspaceReadNotFoundError), ("link", InvalidManifestPathError)):
            with pytest.raises(error):
                await session.read(Path(path))
        await session.exec("rm link")
        with pytest.raises(ExecTimeoutError):
            await session.exec("sleep 600", timeout=0.05)
        begun = await session.pty_exec_start("read line; echo got $line; exit 3", tty=True, yield_time_s=0)
        ended = await session.pty_write_stdin(session_id=begun.process_id, chars="keys\n", yield_time_s=30)
        assert (ended.process_id, ended.exit_code) == (None, 3) and b"got keys" in ended.output
    (archive,) = (tmp_path / "own").glob("*.tar")
    with tarfile.open(archive) as tar:
        assert {Path(name).name for name in tar.getnames()} - {""} == {"file"}

    await aholdover.exec(session.state.scope, "echo newer > file")
    state = client.deserialize_session_state(json.loads(json.dumps(client.serialize_session_state(session.state))))
    async with await client.resume(state) as resumed:
        assert (await resumed.read(Path("file"))).read() == b"newer\n"


def with_memory(gate):
    async def extract(_):
        await gate()
        memory = {"rollout_slug": "tabs", "rollout_summary": "summary", "raw_memory": "Alice prefers tabs."}
        return [assistant_message(json.dumps(memory))]

    phases = {"phase_one_model": ScriptedModel([ModelStep.respond(extract)])}
    phases["phase_two_model"] = scripted("cp memories/raw_memories.md memories/MEMORY.md").model
    return scripted("true", capabilities=[Shell(), Memory(read=None, generate=MemoryGenerateConfig(**phases))])


def memory(environment):
    return subprocess.check_output([BINARY, "cat", "a:/workspace/memories/MEMORY.md"], env=environment, text=True)


@pytest.mark.parametrize("server_gets_sigterm", [False, True])
async def test_memories_are_written_under_a_hold_after_the_answer(environment, serve, server_gets_sigterm):
    answered = asyncio.Event()
    async with AsyncHoldover(server_gets_sigterm and serve() or None) as holdover:
        await run(HoldoverSandboxClient(holdover), with_memory(answered.wait))
        assert (await holdover.status("a")).holds == ["agent-memory"]
        if server_gets_sigterm:
            serve.processes[0].terminate()
            while (await holdover.health())["status"] != "closing":
                pass
        answered.set()
    assert not server_gets_sigterm or serve.processes[0].wait() == 0
    assert "Alice prefers tabs." in memory(environment)


def test_with_a_blocking_client_the_run_waits_for_its_memories(environment):
    with Holdover() as holdover:
        asyncio.run(run(HoldoverSandboxClient(holdover), with_memory(lambda: asyncio.sleep(0))))
    assert "Alice prefers tabs." in memory(environment)
