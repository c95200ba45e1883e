"""Measures pods beside Docker's containers and Kubernetes' own exec. See docs/performance.md."""

import http.client
import json
import os
import socket
import ssl
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import count
from typing import Any

POD = {"ENGINE": "kubernetes", "KUBERNETES__GUEST_IMAGE": "holdover-test-guest"}


class Server:
    def __init__(self, port: int) -> None:
        self.connection = http.client.HTTPConnection("127.0.0.1", port)

    def call(self, path: str, body: object = None) -> bytes:
        method, text = ("GET", None) if body is None else ("POST", json.dumps(body).encode())
        self.connection.request(method, path, text, {"Authorization": "Bearer t"})
        answer = self.connection.getresponse()
        content = answer.read()
        assert answer.status < 300, content
        return content

    def lease(self, scope: str) -> str:
        return f"/v1/leases/{json.loads(self.call('/v1/leases', {'scope': scope}))['id']}"

    def turn(self) -> None:
        self.call("/v1/scopes/warm/exec", {"command": "echo line >> notes"})


@contextmanager
def serve(settings: dict[str, str]) -> Iterator[Server]:
    with tempfile.TemporaryDirectory() as folder:
        settings = {"DATA_DIR": folder, "TOKEN": "t", "LISTEN": "127.0.0.1:0", **settings}
        settings |= {"SANDBOX__IMAGE": "holdover-test-debian", "SANDBOX__PARK_TIMEOUT": "0"}
        env = os.environ | {f"HOLDOVER_{name}": value for name, value in settings.items()}
        with open(f"{folder}/log", "w") as log, open(log.name) as lines:
            process = subprocess.Popen([sys.argv[1], "serve"], env=env, stderr=log)
            try:
                while "http://127.0.0.1:" not in (line := lines.readline()):
                    assert process.poll() is None, line
                    time.sleep(0.01)
                yield Server(int(line.split("http://127.0.0.1:")[1].split()[0].strip('"')))
            finally:
                process.terminate()
                process.wait()


def timed(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def kubernetes_exec(pod: str) -> Callable[[], None]:
    with open(os.environ["KUBECONFIG"]) as file:
        config: Any = json.load(file)
    cluster, user = config["clusters"][0]["cluster"], config["users"][0]["user"]
    tls = ssl.create_default_context(cafile=cluster["certificate-authority"])
    tls.load_cert_chain(user["client-certificate"], user["client-key"])
    host, port = cluster["server"].removeprefix("https://").split(":")
    request = (
        f"GET /api/v1/namespaces/default/pods/{pod}/exec?container=sandbox&stdout=true&command=true"
        f" HTTP/1.1\r\nHost: {host}\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n"
        "Sec-WebSocket-Version: 13\r\nSec-WebSocket-Key: AAAAAAAAAAAAAAAAAAAAAA==\r\n"
        "Sec-WebSocket-Protocol: v5.channel.k8s.io\r\n\r\n"
    )

    def run() -> None:
        with tls.wrap_socket(socket.create_connection((host, int(port))), server_hostname=host) as s:
            s.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            s.sendall(request.encode())
            while b'"Success"' not in (chunk := s.recv(65536)):
                assert chunk, "the exec failed"

    return run


def first_output(server: Server, scope: str) -> float:
    started = time.perf_counter()
    lease = server.lease(scope)
    server.call(f"{lease}/exec", {"argv": ["echo", "hi"]})
    took = time.perf_counter() - started
    server.call(f"{lease}/release?wait=true", {})
    server.call(f"/v1/scopes/{scope}/stop", {})
    return took


def report(measure: str, ours: list[float], other: str, theirs: list[float]) -> None:
    a, b = (statistics.median(times) * 1000 for times in (ours, theirs))
    ratio = f"{b / a:.1f}x faster" if a < b else f"{a / b:.2f}x"
    print(f"| {measure} | {a:.2f} ms | {other}: {b:.1f} ms | {ratio} |")


def main() -> None:
    unpooled, names = {"SANDBOX__POOL": "0"}, map(str, count())
    with serve(unpooled) as docker, serve(POD | unpooled) as pods:
        turns = [(timed(pods.turn), timed(docker.turn)) for _ in range(200)]
        report("warm turn", [a for a, _ in turns], "on Docker", [b for _, b in turns])
        lease = pods.lease("warm")
        theirs = kubernetes_exec(json.loads(pods.call("/v1/scopes/warm"))["container"])
        ours = [timed(lambda: pods.call(f"{lease}/exec", {"argv": ["true"]})) for _ in range(500)]
        report("exec of `true`", ours, "Kubernetes' exec", [timed(theirs) for _ in range(30)])
        pods.call(f"{lease}/release?wait=true", {})
        new = [first_output(pods, next(names)) for _ in range(5)]
    with serve(POD) as pods:
        pooled = []
        for _ in range(7):
            while b"holdover_pooled_containers 1" not in pods.call("/metrics"):
                time.sleep(0.1)
            pooled.append(first_output(pods, next(names)))
        report("new scope to first output, from the pool", pooled, "a new pod", new)


if __name__ == "__main__":
    main()
