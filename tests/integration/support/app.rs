//! A web app in a sandbox, and somebody who has a preview of it.

use reqwest::{Method, RequestBuilder};
use serde_json::json;

use super::{Answer, Server, until};

pub const APP: &str = r#"
import base64, hashlib, http.server, json, os, time
class App(http.server.BaseHTTPRequestHandler):
    def answer(self, status, *headers):
        self.send_response(status)
        for header in headers: self.send_header(*header)
        self.end_headers()
    def do_POST(self):
        body = self.rfile.read(int(self.headers["content-length"]))
        self.answer(201, ("Set-Cookie", self.headers.get("x-cookie", "a=b")), ("X-App", "yes"), ("Content-Security-Policy", "default-src *"))
        seen = {name.lower(): value for name, value in self.headers.items()}
        self.wfile.write(json.dumps({"path": self.path, "headers": seen, "length": len(body)}).encode())
    def do_GET(self):
        if self.path.startswith("/old?"): return self.answer(307, ("Location", self.headers["x-to"]))
        if self.path == "/stream":
            self.answer(200)
            self.wfile.write(b"first")
            while not os.path.exists("go"): time.sleep(0.01)
            return self.wfile.write(b"second")
        if self.path != "/socket": return self.answer(204)
        digest = hashlib.sha1((self.headers["sec-websocket-key"] + "258EAFA5-E914-47DA-95CA-C5AB0DC85B11").encode())
        self.protocol_version = "HTTP/1.1"
        self.answer(101, ("Upgrade", "websocket"), ("Connection", "Upgrade"), ("Sec-WebSocket-Accept", base64.b64encode(digest.digest()).decode()))
        length, mask = self.rfile.read(2)[1] & 127, self.rfile.read(4)
        text = bytes(byte ^ mask[i % 4] for i, byte in enumerate(self.rfile.read(length))).upper()
        self.wfile.write(bytes([0x81, length]) + text)
http.server.ThreadingHTTPServer(("127.0.0.1", 8000), App).serve_forever()
"#;

impl Server {
    /// Runs the app as a service of the scope, on port 8000.
    pub async fn start_app(&self, scope: &str) {
        let lease = self.acquire(scope).await;
        let process =
            json!({"name": "app", "argv": ["python3", "-c", APP], "lifetime": "workspace"});
        self.post(&format!("{lease}/processes"), process).await.expect(201);
        let port = format!("/v1/scopes/{scope}/ports/8000");
        until("the app listens", async || self.get(&port).await.status == 204).await;
        self.release(&lease).await;
    }
}

/// It dials the server, whatever host the link names.
pub struct Visitor<'a> {
    server: &'a Server,
    pub host: String,
}

impl<'a> Visitor<'a> {
    pub fn of(server: &'a Server, link: &str) -> Self {
        Self { server, host: link.split('/').nth(2).unwrap().to_owned() }
    }

    pub fn request(&self, method: Method, path: &str) -> RequestBuilder {
        let url = format!("{}{path}", self.server.url);
        self.server.client.request(method, url).header("host", &self.host)
    }

    /// Only the app answers a GET with 204, or echoes a POST.
    pub async fn assert_no_path_reaches_the_api(&self) {
        let token = &self.server.token;
        for path in [
            "/v1/scopes",
            "/healthz",
            "/metrics",
            "/ui/",
            "/mcp",
            "/sandboxes",
            "//v1/usage",
            "/%2e%2e%2fv1/scopes",
        ] {
            Answer::to(self.request(Method::GET, path).bearer_auth(token)).await.expect(204);
        }
        let acquire = self.request(Method::POST, "/v1/leases").json(&json!({"scope": "other"}));
        let seen = Answer::to(acquire.header("holdover-forwarded", "forged")).await.expect(201);
        let names = seen["headers"].as_object().expect("the app answers").keys();
        assert_eq!(names.filter(|name| name.starts_with("holdover-")).count(), 0, "{seen}");
    }
}
