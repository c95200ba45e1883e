//! A tenant that uses all of its share of everything does not keep another from working.

use std::time::Duration;

use futures_util::{StreamExt, stream};
use reqwest::{Method, RequestBuilder, Response};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use serde_json::json;
use tokio::task::JoinSet;

use crate::support::*;

/// Requests that are waiting, and answers that nobody reads.
#[derive(Default)]
struct Held(JoinSet<Response>, Vec<Response>);

impl Held {
    fn send(&mut self, count: usize, request: impl Fn(usize) -> RequestBuilder) {
        for request in (0..count).map(request) {
            self.0.spawn(async { request.send().await.unwrap() });
        }
    }

    /// Sends one request more than `share`, and expects a refusal that names `what`.
    async fn fill(&mut self, share: usize, what: &str, request: impl Fn(usize) -> RequestBuilder) {
        self.send(share + 1, request);
        let refusal = loop {
            let next = tokio::time::timeout(PATIENCE, self.0.join_next()).await;
            match next.ok().flatten().unwrap_or_else(|| panic!("no {what} were refused")).unwrap() {
                answer if answer.status() == 200 => self.1.push(answer),
                refusal => break refusal,
            }
        };
        let (status, problem) = (refusal.status().as_u16(), refusal.text().await.unwrap());
        assert!(status == 429 && problem.contains(what), "{what}: {problem}");
    }
}

/// A body that never ends, and is never silent for long enough to be cut off.
fn endless(first: usize) -> reqwest::Body {
    let drip = stream::repeat(()).then(|()| tokio::time::sleep(Duration::from_secs(5)));
    reqwest::Body::wrap_stream(once(vec![b' '; first]).chain(drip.flat_map(|()| once(" "))))
}

#[tokio::test]
async fn a_tenant_at_every_cap_leaves_another_its_turn() {
    // The server inherits this.
    let files = getrlimit(Resource::Nofile);
    let current = files.current.map(|current| current.max(4096));
    setrlimit(Resource::Nofile, Rlimit { current, ..files }).unwrap();
    let settings = "max_waiters = 24\nsandbox.pids = 4096\ntenants.acme = { token = 'acme', max_sandboxes = 1 }\ntenants.zeta.token = 'zeta'";
    let rig = Rig::new(settings).await;
    let server = Server::start(&rig).await;
    let get = |path: &str| server.request_as("acme", Method::GET, path);
    let post = |path: &str| server.request_as("acme", Method::POST, path);

    // More than the sockets' buffers take.
    let big = json!({"command": "yes | head -c 40000000 > big"});
    Answer::to(post("/v1/scopes/a/exec").json(&big)).await.expect(200);
    let acquire = json!({"scope": "a", "wait_ms": 600_000});
    let lease = Answer::to(post("/v1/leases").json(&acquire)).await.expect(201);
    let lease = format!("/v1/leases/{}", lease["id"].as_str().unwrap());

    let mut held = Held::default();
    held.fill(16, "exports", |_| get("/v1/scopes/a/snapshots/1/tar")).await;
    held.fill(16, "snapshots", |_| get("/v1/scopes/a/snapshots/1/files?path=big")).await;
    held.fill(16, "imports", |n| post(&format!("/v1/scopes/s{n}/import")).body(endless(1))).await;
    held.fill(16, "folders", |_| get(&format!("{lease}/tar"))).await;
    held.fill(64, "files", |_| get(&format!("{lease}/files?path=big"))).await;
    let sleep = json!({"argv": ["sleep", "600"], "no_timeout": true});
    held.fill(256, "commands", |_| post(&format!("{lease}/exec")).json(&sleep)).await;
    // These wait instead of being refused: searches for the busy guest, and rollbacks for the lease.
    held.send(33, |_| post(&format!("{lease}/files/search")).json(&json!({"pattern": "n"})));
    held.send(20, |_| post("/v1/scopes/a/rollback").json(&json!({"snapshot": 1})));
    let padded = format!("{acquire}{}", " ".repeat(15 << 20));
    held.fill(4, "KiB", |_| post("/v1/leases").body(padded.clone())).await;
    let waiting = async || Answer::to(get("/v1/scopes/a")).await.expect(200)["waiting"].clone();
    until("16 rollbacks and 4 acquires wait", async || waiting().await == 20).await;
    held.fill(4, "queue_full", |_| post("/v1/leases").json(&acquire)).await;
    held.fill(16, "uploads", |_| post("/v1/leases").body(endless(65 << 10))).await;
    // Of 512 + 24, this many are left.
    held.fill(75, "open requests", |_| get("/v1/events")).await;

    let zeta = |method, path: &str| server.request_as("zeta", method, path);
    let mut events = Sse::open(zeta(Method::GET, "/v1/events")).await;
    let turn = json!({"command": "wc -c | tee count", "stdin": "x".repeat(2 << 20)});
    let turn = zeta(Method::POST, "/v1/scopes/a/exec").header("idempotency-key", "k").json(&turn);
    let answer = Answer::to(turn).await.expect(200);
    assert_eq!(answer["stdout"], "2097152\n");
    assert_eq!(events.until("saved").await["snapshot"], answer["receipt"]["snapshot"]);
    let read = zeta(Method::GET, "/v1/scopes/a/snapshots/latest/files?path=count");
    assert_eq!(Answer::to(read).await.expect(200), 2_097_152);
    Answer::to(get("/v1/scopes")).await.refused(429, "exhausted");

    drop(held);
    until("the tenant has its share back", async || {
        Answer::to(get("/v1/scopes/a")).await.body["waiting"] == 0
    })
    .await;
    let padded = format!("{}{}", json!({"command": "true"}), " ".repeat(15 << 20));
    for _ in 0..5 {
        Answer::to(post(&format!("{lease}/exec")).body(padded.clone())).await.expect(200);
    }
    Answer::to(post(&format!("{lease}/release?wait=true"))).await.expect(200);
    server.stop(&rig).await;
}
