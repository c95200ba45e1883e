import json
import os
import sqlite3
import subprocess
import sys
import time
from pathlib import Path

import pytest
from holdover import AsyncHoldover, Holdover

BINARY = str(Path(sys.executable).with_name("holdover"))
ROOT = Path(__file__).parents[2]
WORK = Path(os.environ["WORK"])
PYTHON = "holdover-test-python"


def until(holds):
    """Only a test that has already failed reaches the limit."""
    deadline = time.monotonic() + 120
    while not holds():
        assert time.monotonic() < deadline, "it never came about"
        time.sleep(0.01)


def docker(*args):
    return subprocess.run(["docker", *args], check=True, capture_output=True, text=True).stdout.split()


@pytest.fixture
def environment(tmp_path):
    """The settings of a new data directory. All that its store makes on the engine is removed."""
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("HOLDOVER_")}
    settings = {"DATA_DIR": str(tmp_path), "TOKEN": "test", "SANDBOX__IMAGE": "holdover-test-busybox"}
    quiet = {"OPENAI_AGENTS_DISABLE_TRACING": "1", "LANGSMITH_TRACING": "false"}
    yield inherited | quiet | {f"HOLDOVER_{name}": value for name, value in settings.items()}
    if not (tmp_path / "catalog.db").exists():
        return
    with sqlite3.connect(tmp_path / "catalog.db") as catalog:
        (store,) = catalog.execute("SELECT value FROM meta WHERE key = 'store_id'").fetchone()
    label = f"label=holdover.store={store}"
    for container in docker("ps", "-aq", "--filter", label):
        docker("rm", "-fv", container)
    for volume in docker("volume", "ls", "-q", "--filter", label):
        docker("volume", "rm", volume)
    for tag in docker("images", "--format", "{{.Repository}}:{{.Tag}}", f"holdover-{store[:12]}"):
        docker("image", "rm", tag)


@pytest.fixture
def serve(environment, tmp_path):
    """Starts a server with further settings, and gives its URL."""
    servers = []

    def start(**settings):
        env = environment | {f"HOLDOVER_{name}": value for name, value in settings.items()}
        argv = [BINARY, "serve", "--listen", "127.0.0.1:0", "--log-format", "json"]
        servers.append(subprocess.Popen(argv, env=env, stderr=subprocess.PIPE))
        url = json.loads(servers[-1].stderr.readline())["url"]
        with open(tmp_path / "log", "ab") as log:
            servers.append(subprocess.Popen(["cat"], stdin=servers[-1].stderr, stdout=log))
        return url

    start.processes = servers
    yield start
    for server in servers:
        server.terminate()
        server.wait()


@pytest.fixture
def configure(environment, monkeypatch):
    """Gives this process the settings, with further ones."""

    def configure(**settings):
        environment.update({f"HOLDOVER_{name}": value for name, value in settings.items()})
        for name, value in environment.items():
            monkeypatch.setenv(name, value)

    configure()
    return configure


@pytest.fixture
def holdover(configure):
    with Holdover() as holdover:
        yield holdover


@pytest.fixture
async def aholdover(configure):
    async with AsyncHoldover() as holdover:
        yield holdover


@pytest.fixture
def kernels(configure, tmp_path):
    """Sandboxes have the newest ipykernel, matplotlib and a kernel for bash."""
    (tmp_path / "kernels.toml").write_text(f"""
        [sandbox]
        mounts = [{{ from = "{WORK / "kernels"}", to = "/kernels" }}]
        env = {{ PYTHONPATH = "/kernels", JUPYTER_PATH = "/kernels/share/jupyter" }}
    """)
    configure(SANDBOX__IMAGE=PYTHON, CONFIG=str(tmp_path / "kernels.toml"))
