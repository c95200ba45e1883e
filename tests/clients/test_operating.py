"""Credentials, traces and what an operator sees, through the Python client."""

import http.server
import ssl
import threading
from collections import defaultdict

import pytest
import trustme
from conftest import until
from holdover import Holdover, errors
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest


@pytest.fixture
def site():
    """Starts a server on loopback, and gives its address and the headers and bodies that it gets."""
    servers = []

    def start(tls=None):
        got = []

        class Handler(http.server.BaseHTTPRequestHandler):
            def do_GET(self):
                got.append((self.headers, self.rfile.read(int(self.headers.get("content-length", 0)))))
                self.send_response(200)
                self.send_header("content-length", "0")
                self.end_headers()

            do_POST = do_GET

        servers.append(server := http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler))
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        return f"127.0.0.1:{server.server_port}", got

    yield start
    for server in servers:
        server.shutdown()
        server.server_close()


def test_requests_and_httpx_send_a_credential_with_no_set_up(kernels, configure, site, tmp_path, monkeypatch):
    authority, tls = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(tls)
    authority.cert_pem.write_to_path(tmp_path / "root.pem")
    address, got = site(tls)
    configure(SANDBOX__NETWORK="allowlist", SANDBOX__ALLOW=address)
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "root.pem"))
    url = f"https://{address}"
    # Python 3.13 asks this much of a certificate.
    strict = "c = ssl.create_default_context(); c.verify_flags |= ssl.VERIFY_X509_STRICT"
    calls = f"requests.get({url!r}); httpx.get({url!r}); {strict}; httpx.get({url!r}, verify=c)"
    with Holdover() as holdover:
        credential = {"origin": url, "header": "X-Api-Key", "value": "lent"}
        turn = holdover.exec("a", ["python3", "-c", f"import httpx, requests, ssl; {calls}"], credentials=[credential])
    assert turn.success, turn.stderr
    assert [headers["x-api-key"] for headers, _ in got] == ["lent"] * 3


def test_a_turn_is_one_trace_under_the_callers(configure, site, monkeypatch):
    address, got = site()
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", f"http://{address}")
    trace, caller = "ab" * 16, "cd" * 8
    with Holdover() as holdover:
        with holdover.lease("a", traceparent=f"00-{trace}-{caller}-01") as lease:
            lease.exec("echo a secret")
            hold = lease.hold("flush")
        with hold:
            hold.exec("touch late")
        holdover.exec("a", "true", traceparent="malformed\r\n")
    traces = defaultdict(list)
    for _, body in got:
        assert b"secret" not in body
        for resource in ExportTraceServiceRequest.FromString(body).resource_spans:
            for span in (span for scope in resource.scope_spans for span in scope.spans):
                traces[span.trace_id.hex()].append(span)
    assert len(traces) == 2
    (turn,) = (span for span in traces[trace] if span.parent_span_id.hex() == caller)
    parts = [span for span in traces[trace] if span.parent_span_id == turn.span_id]
    names = ["command", "command", "drain", "hold", "lease", "save", "start", "wait"]
    assert (turn.name, sorted(span.name for span in parts)) == ("turn", names)
    for span in parts:
        assert turn.start_time_unix_nano <= span.start_time_unix_nano, span.name
        assert span.start_time_unix_nano <= span.end_time_unix_nano <= turn.end_time_unix_nano, span.name


def test_a_lease_that_lasts(holdover):
    with holdover.lease("a", autosave=True) as lease:
        lease.write("tree/file", "text", attributes={"made": "here"})
        (file,) = lease.describe("tree", depth=1)
        assert (file.path, file.owner, file.attributes) == ("/workspace/tree/file", "root", {"made": "here"})
        assert lease.resources().memory_bytes > 0
        until(lambda: holdover.status("a").snapshot)
        lease.set_allow([])
        assert holdover.read("a", "tree/file", snapshot=lease.pause().snapshot) == b"text"
        until(lambda: holdover.status("a").state == "paused")
        lease.resume()


def test_the_operators_calls(serve):
    with Holdover(serve(SANDBOX__AUDIT="true"), "test") as holdover:
        with holdover.lease("a", label="mine") as lease:
            lease.exec("touch file; sleep 600 >/dev/null 2>&1 &")
            assert holdover.status("a").label == "mine" and holdover.processes("a")
        assert lease.receipt().snapshot == holdover.turns("a")[0].snapshot == 1
        assert holdover.upgrade("a", if_outdated=True).label == "mine"
        assert [(entry.label, entry.exit_code) for entry in holdover.commands("a")] == [("mine", 0)]
        assert [usage.scopes for usage in holdover.usage()] == [1] and holdover.reload() == []
        preview = holdover.preview("a", 8000, ttl=60)
        assert ".localhost:" in preview.url and [it.id for it in holdover.previews("a")] == [preview.id]
        holdover.revoke_preview("a", preview.id)
        with pytest.raises(errors.PreviewNotFound):
            holdover.revoke_preview("a", preview.id)
