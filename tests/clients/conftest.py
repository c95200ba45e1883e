import json
import os
import sqlite3
import subprocess

import pytest

BINARY = os.environ["BINARY"]


def docker(*args):
    return subprocess.run(["docker", *args], check=True, capture_output=True, text=True).stdout.split()


@pytest.fixture
def environment(tmp_path):
    """The settings of a new data directory. All that its store makes on the engine is removed."""
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("HOLDOVER_")}
    settings = {"DATA_DIR": str(tmp_path), "TOKEN": "test", "SANDBOX__IMAGE": "holdover-test-busybox"}
    yield inherited | {f"HOLDOVER_{name}": value for name, value in settings.items()}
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

    yield start
    for server in servers:
        server.terminate()
        server.wait()
