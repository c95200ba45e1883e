"""The Python client's calls. The blocking client is generated from the other, so each call is tried in one of them."""

import asyncio
import base64
import dataclasses
import hashlib
import io
import json
import math
import re
import subprocess
import sys
from datetime import timedelta
from pathlib import PurePosixPath

import holdover as package
import pytest
from conftest import ROOT
from holdover import CellStatus, Chunk, Exit, Holdover, HoldoverError, Receipt, errors, models

OPENAPI = json.loads((ROOT / "docs/openapi.json").read_text())
ODD = "a b/%2F?x=1&y#é+\n"


def test_commands(holdover):
    with holdover.lease("a/b ?é", env={"KEY": "the lease's"}, label="test", wait=timedelta(minutes=1)) as lease:
        assert (lease.start, lease.snapshot, lease.scope) == ("new", None, "a/b ?é")
        output = lease.exec("cat; echo $KEY $OWN $PWD >&2; exit 3", stdin=b"\xff\0", env={"OWN": "own"}, cwd="/tmp")
        assert (output.stdout_bytes, output.stdout, output.stderr) == (b"\xff\0", "\ufffd\0", "the lease's own /tmp\n")
        assert (output.exit_code, output.success) == (3, False)
        assert lease.exec(["echo", "$KEY;", PurePosixPath("x")], timeout=math.inf).stdout == "$KEY; x\n"
        assert lease.exec("id -u", user="agent").stdout == "1000\n"
        assert lease.exec("sleep 600", timeout=0.05).timed_out
        with pytest.raises(errors.InvalidRequest, match="timeuot"):
            lease.exec("true", timeuot=1)

        with lease.stream(r"printf '\303'; cat; exec sleep 600", stdin_open=True) as running:
            assert next(running) == Chunk("stdout", b"\xc3", "")
            running.write(iter([b"\xa9"]), close=True)
            assert next(running) == Chunk("stdout", b"\xa9", "é")
            running.signal(15)
            assert [event.shell_status for event in running] == [143]
        with lease.child("reviewer", env={"KEY": "its own"}) as child:
            assert child.exec("echo $KEY").stdout == "its own\n"
        assert lease.checkpoint().snapshot == 1
    turn = holdover.exec("a/b ?é", "echo turn | tee file")
    assert (turn.stdout, turn.receipt.changed_files) == ("turn\n", 1)
    assert [type(event) for event in holdover.stream("a/b ?é", "cat file")] == [Chunk, Exit, Receipt]
    assert holdover.call_tool("a/b ?é", "read", {"path": "file"}).text == "1\tturn\n"


async def test_files(aholdover, tmp_path):
    async def pieces(fail=False):
        yield b"one\n"
        yield b""
        if fail:
            raise BrokenPipeError("the source's own")
        yield b"two\n"

    async with aholdover.lease("a") as lease:
        await lease.write(ODD, pieces(), mode=0o600)
        with pytest.raises(BrokenPipeError, match="source's own"):
            await lease.write(ODD, pieces(fail=True))
        await lease.append(ODD, "é")
        await lease.edit(ODD, "two", "2")
        assert await lease.read_text(ODD) == "one\n2\né"
        assert await lease.read(ODD, offset=4, length=1) == b"2"
        assert await lease.read(ODD, length=0) == b""
        assert (await lease.read_lines(ODD, 2, 1)).text == "2\n"
        assert (await lease.stat(ODD)).mode.endswith("600")
        assert [match.line for match in (await lease.search("ONE", ignore_case=True)).matches] == [1]
        with pytest.raises(PermissionError):
            await lease.read(ODD, user="agent")

        async with lease.watch() as changes:
            await lease.mkdir("made")
            assert await anext(changes) == models.FileEvent("created", "made", directory=True, filled=False)
        await lease.rename(ODD, "made/file")
        await lease.put_tar("copy", await lease.get_tar("made"))
        assert (await lease.glob("*/file")).paths == ["copy/file", "made/file"]
        await lease.remove("made", recursive=True)
        assert [file.name for file in await lease.list()] == ["a b", "copy"]
        with pytest.raises(FileNotFoundError) as missing:
            await lease.read("made/file")
        assert (missing.value.code, missing.value.status) == ("file_not_found", 404)

        # The server refuses this long before it has all been sent.
        for content in (bytes(64 << 20), io.BytesIO(bytes(64 << 20))):
            with pytest.raises(errors.WrongFileKind):
                await lease.write("copy", content)
        await asyncio.gather(*(lease.write(f"many/{number}", str(number)) for number in range(50)))
        assert await asyncio.gather(*(lease.read_text(f"many/{n}") for n in range(50))) == [str(n) for n in range(50)]


@pytest.mark.parametrize("prefix", ["", "Async"])
def test_a_large_file_streams_in_and_out_in_little_memory(environment, tmp_path, prefix):
    size = 300 << 20
    with open(tmp_path / "large", "wb") as large:
        large.truncate(size)
    program = f"""
import asyncio, hashlib, holdover
async def main():
    async with holdover.{prefix}Holdover() as client, client.lease("a") as lease:
        await lease.write("large", open({str(tmp_path / "large")!r}, "rb"))
        digest = hashlib.sha1()
        async for piece in lease.open("large"):
            digest.update(piece)
        await lease.discard()
    print(digest.hexdigest(), open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
asyncio.run(main())
"""
    program = program if prefix else re.sub(r"async (?!def)|await ", "", program)
    digest, peak_kib = subprocess.check_output([sys.executable, "-c", program], env=environment, text=True).split()
    assert digest == hashlib.sha1(bytes(size)).hexdigest() and int(peak_kib) < 100 << 10


def test_processes_terminals_and_ports(holdover):
    with holdover.lease("a") as lease:
        cat = lease.start_process("a/cat", ["cat"])
        cat.write("hello", close=True)
        assert b"".join(piece.data for piece in cat.follow()) == b"hello"
        assert (cat.wait().exit_code, cat.output(1).text) == (0, "ello")

        shell = lease.start_process("shell", "read line; stty size; echo got $line; exit 4", terminal=(80, 24))
        with shell.attach() as terminal:
            terminal.resize(100, 40)
            terminal.write("keys\n")
            shown = b"".join(terminal)
        assert shown.endswith(b"40 100\r\ngot keys\r\n")
        assert (terminal.exit.exit_code, terminal.offset) == (4, len(shown))

        lease.write("page.txt", "served")
        web = lease.start_process("web", "httpd -f -p 8000", lifetime="workspace")
        lease.exec("until wget -qO- localhost:8000/page.txt; do sleep 0.01; done")
        assert holdover.fetch("a", 8000, "/page.txt?q=é").body == b"served"
        assert holdover.fetch("a", 8000, "/page.txt", method="HEAD").status == 200
        assert holdover.fetch("a", 8000, "/missing").status == 404
        with pytest.raises(errors.InvalidRequest):
            holdover.fetch("a", 8000, headers={"x": "1\r\nInjected: 1"})
        with holdover.tunnel("a", 8000) as tunnel:
            tunnel.write(b"GET /page.txt HTTP/1.0\r\n\r\n")
            tunnel.end_writing()
            assert b"".join(tunnel).endswith(b"served")
        with pytest.raises(errors.PortClosed):
            holdover.tunnel("a", 8001)
        assert [process.name for process in lease.processes() if process.running] == ["web"]
        web.stop()
        with pytest.raises(errors.ProcessNotFound):
            web.info()

        attached = lease.start_process("sleep", "sleep 600").attach()
    with pytest.raises(errors.LeaseEnded):
        attached.read()


def test_history_and_operations(holdover):
    with holdover.events("a") as events:
        holdover.exec("a", "echo one > file")
        assert next(event for event in events if event["type"] == "saved")["snapshot"] == 1
    assert holdover.name_snapshot("a", "good") == 1
    holdover.exec("a", "echo two > file; touch other")
    assert [(it.change, it.path) for it in holdover.diff("a", exclude=["other"])] == [("modified", "/workspace/file")]
    assert b"-one\n+two\n" in holdover.patch("a", "good", 2, folder="/workspace")
    assert holdover.read("a", "file", snapshot="good") == b"one\n"
    assert b"".join(holdover.open("a", "file")) == b"two\n"
    assert holdover.fork("a", "b", snapshot=1).origin == "fork"
    assert holdover.import_tar("c", holdover.export_tar("a")).files == 2
    assert holdover.rollback("a", "good").snapshot == 3
    assert [file.name for file in holdover.list_files("a")] == ["file"]
    holdover.remove_name("a", "good")
    assert [(it.snapshot, it.names) for it in holdover.snapshots("a")] == [(3, []), (2, []), (1, [])]
    assert holdover.set_template("b", "default").template == "default"
    assert holdover.upgrade("b").snapshot >= 1

    stuck = holdover.lease("a")
    with pytest.raises(errors.ScopeBusy):
        holdover.lease("a", wait=0)
    assert holdover.release("a") and stuck.receipt().snapshot == 3
    holdover.stop("a")
    holdover.discard("a")
    holdover.delete("c")
    assert [status.scope for status in holdover.scopes()] == ["a", "b"]
    assert holdover.verify()["damaged"] == [] and "removed" in holdover.gc(dry_run=True)
    assert holdover.doctor()["checks"] and holdover.health()["status"] == "ok" and "holdover_" in holdover.metrics()


def test_cells(kernels):
    with Holdover() as holdover:
        with holdover.lease("a") as lease:
            lease.run_code("from matplotlib import pyplot\ndef plot(): pyplot.plot([1, 2])")
        with holdover.lease("a") as lease:
            assert base64.b64decode(lease.run_code("plot()").results[0]["image/png"]).startswith(b"\x89PNG")
            assert lease.run_code("plot", context="other").error.name == "NameError"
            assert "Signature: len" in lease.run_code("len?").stdout
            assert lease.run_code("import os; os.system('echo native')").stdout == "native\n"
            assert lease.run_code("while True: pass", timeout=0.2).timed_out
            printed, result, end = lease.stream_code("print('é'); 2")
            assert (printed.text, result, type(end), end.error) == ("é\n", {"text/plain": "2"}, CellStatus, None)

            lease.exec("python3 -m bash_kernel.install --user")
            assert lease.run_code("word=kept", language="Bash").new_kernel
            assert lease.run_code("sleep 600", language="bash", timeout=0.5).error.name == "TimeoutError"
            assert lease.run_code("echo $word $PWD", context="bash").stdout == "kept /workspace\n"


def test_the_manuals_examples_run(environment, kernels, tmp_path):
    for page in ("README.md", "docs/python.md", "docs/notebooks.md"):
        blocks = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
        whole_programs = [block for block in blocks if "Holdover() as holdover" in block]
        assert whole_programs
        for program in whole_programs:
            subprocess.run([sys.executable, "-c", program], env=environment, cwd=tmp_path, check=True)


def test_every_route_is_called_somewhere():
    source = "".join(path.read_text() for path in (ROOT / "python/holdover/_async").glob("*.py"))
    steps = {step for path in OPENAPI["paths"] for step in path.split("/") if step and "{" not in step}
    assert {step for step in steps if not re.search(f'["/]{step}["/]', source)} == {"openapi.json", "cancel"}


def test_every_field_of_an_answer_is_in_its_model():
    renamed = {"Output": "ExecAnswer", "Turn": "TurnAnswer", "ProcessInfo": "Process", "ScopeStatus": "Scope"}
    kinds = [kind for kind in vars(models).values() if dataclasses.is_dataclass(kind)]
    for kind in set(kinds) - {Chunk, models.PortAnswer}:
        schema = OPENAPI["components"]["schemas"][renamed.get(kind.__name__, kind.__name__)]
        assert {key for _, key, _ in models._readers(kind)} == set(schema["properties"]), kind
        assert getattr(package, kind.__name__) is kind


def test_every_code_has_its_exception():
    table = (ROOT / "docs/http.md").read_text().split("| Status | Codes |")[1].split("\n\n")[0]
    codes = re.findall(r"`([a-z_]+)`", table)
    assert len(codes) > 50
    for code in codes:
        kind = type(HoldoverError.from_problem({"code": code, "detail": ""}))
        assert kind is not HoldoverError and getattr(package, kind.__name__).code == code
    newer = HoldoverError.from_problem({"code": "newer", "detail": "text"})
    assert (type(newer), newer.code, str(newer)) == (HoldoverError, "newer", "text")


def test_a_turn_that_cannot_be_saved_still_gives_its_output(configure):
    configure(SANDBOX__MAX_SNAPSHOT_ENTRIES="100")
    holdover = Holdover()
    with pytest.raises(errors.SnapshotTooLarge) as unsaved:
        holdover.exec("a", "seq 200 | xargs touch; echo ran")
    assert unsaved.value.result.stdout == "ran\n"
    with pytest.raises(errors.NotAllSaved):
        holdover.close()
