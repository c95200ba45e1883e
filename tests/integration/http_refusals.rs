//! What the HTTP API refuses, and what it keeps tenants from.

use std::time::Duration;

use reqwest::Method;
use serde_json::{Value, json};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::time::timeout;

use crate::support::*;

/// Every operation in the OpenAPI document, with its parameters filled in.
pub fn operations(fill: &[(&str, &str)]) -> Vec<(Method, String)> {
    let spec = holdover::http::Api::openapi();
    let each = |(path, methods): (&String, &Value)| {
        let path = fill.iter().fold(path.clone(), |path, (name, value)| path.replace(name, value));
        methods
            .as_object()
            .unwrap()
            .keys()
            .map(|method| (method.to_uppercase().parse().unwrap(), path.clone()))
            .collect::<Vec<_>>()
    };
    spec["paths"].as_object().unwrap().iter().flat_map(each).collect()
}

#[tokio::test]
async fn every_route_but_health_wants_a_token() {
    let rig = Rig::new("").await;
    let server = Server::start(&rig).await;
    let near_miss = &server.token[..server.token.len() - 1];
    for (method, path) in operations(&[("{", ""), ("}", "")])
        .into_iter()
        .filter(|(_, path)| path != "/healthz")
        .chain([(Method::GET, "/unknown".into())])
    {
        Answer::to(server.client.request(method.clone(), format!("{}{path}", server.url)))
            .await
            .refused(401, "unauthorized");
        Answer::to(server.request_as(near_miss, method, &path)).await.refused(401, "unauthorized");
    }
    assert_eq!(server.get("/openapi.json").await.expect(200), holdover::http::Api::openapi());
    server.stop(&rig).await;
}

#[tokio::test]
async fn a_bad_request_gets_a_problem_that_names_the_cause() {
    let rig = Rig::new("max_waiters_per_scope = 1").await;
    let server = Server::start(&rig).await;
    let lease = server.acquire("a").await;
    let exec = format!("{lease}/exec");
    let bodies = [
        ("/v1/leases", r#"{"scope": "a""#, "EOF"),
        ("/v1/leases", r#"["a"]"#, "JSON object"),
        ("/v1/leases", "", "give either `scope`"),
        ("/v1/leases", r#"{"scope": "b", "wait": 1}"#, "unknown field `wait`"),
        ("/v1/leases", r#"{"scope": 7}"#, "scope: invalid type"),
        ("/v1/leases", r#"{"scope": "b", "wait_ms": -1}"#, "wait_ms"),
        ("/v1/leases", r#"{"scope": "b", "ttl_ms": 18446744073709551615}"#, "ttl_ms"),
        ("/v1/leases", r#"{"scope": "a\nb"}"#, "control character"),
        ("/v1/leases", r#"{"scope": "b", "template": "gpu"}"#, "gpu"),
        (&exec, r#"{"command": "true", "timeout_ms": 1e30}"#, "timeout_ms"),
        (&exec, r#"{"command": "true", "argv": ["true"]}"#, "either"),
        (&exec, r#"{"command": "cat", "stdin": "!", "encoding": "base64"}"#, "base64"),
        ("/v1/scopes/b/exec", r#"{"argv": []}"#, "argv"),
    ];
    for (path, body, named) in bodies {
        let problem = Answer::to(server.request(Method::POST, path).body(body)).await.expect(400);
        assert!(problem["detail"].as_str().unwrap().contains(named), "{body}: {problem}");
    }
    assert!(
        server
            .get(&format!("{lease}/files"))
            .await
            .refused(400, "invalid_request")
            .contains("path")
    );
    assert!(
        server
            .put(&format!("{lease}/files?path=x&apend=true"), "")
            .await
            .refused(400, "invalid_request")
            .contains("apend")
    );
    server.get("/v1/scopes/%FF").await.refused(400, "invalid_request");
    server.get("/v1/scopes/b").await.refused(404, "scope_not_found");
    server.post("/v1/leases/0123/renew", json!({})).await.refused(404, "lease_not_found");
    server.delete(&lease.replace("leases", "holds")).await.refused(404, "hold_not_found");
    server.get("/v1/leases").await.refused(405, "method_not_allowed");
    server
        .post(&exec, json!({"command": "cat", "stdin": "x".repeat(17 << 20)}))
        .await
        .refused(413, "body_too_large");

    let acquire = || server.request(Method::POST, "/v1/leases").json(&json!({"scope": "a"})).send();
    let waiting = tokio::spawn(acquire());
    server.until_status("a", "waiting", 1).await;
    let full = acquire().await.unwrap();
    assert_eq!(
        (full.status().as_u16(), full.headers()["content-type"].to_str().unwrap()),
        (429, "application/problem+json")
    );
    assert!(full.headers().contains_key("retry-after"));
    waiting.abort();
    server.until_status("a", "waiting", 0).await;
    server.release(&lease).await;
    server.stop(&rig).await;
}

#[tokio::test]
async fn a_tenant_cannot_see_or_reach_anothers() {
    let rig = Rig::new("tenants.acme.token = 'acme-token'\ntenants.zeta = { token = 'zeta-token', templates = ['agent'], max_sandboxes = 1 }").await;
    let server = Server::start(&rig).await;
    let post = |token: &str, path: &str, body: Value| {
        Answer::to(server.request_as(token, Method::POST, path).json(&body))
    };
    let keyed = |token: &str| {
        Answer::to(
            server
                .request_as(token, Method::POST, "/v1/leases")
                .header("idempotency-key", "same")
                .json(&json!({"scope": "shared"})),
        )
    };
    let mut zetas_events =
        Sse::open(server.request_as("zeta-token", Method::GET, "/v1/events")).await;

    post("acme-token", "/v1/scopes/secret/exec", json!({"command": "echo acme > file"}))
        .await
        .expect(200);
    let lease = keyed("acme-token").await.expect(201)["id"].as_str().unwrap().to_owned();
    let hold = post("acme-token", &format!("/v1/leases/{lease}/holds"), json!({"label": "h"}))
        .await
        .expect(201)["id"]
        .as_str()
        .unwrap()
        .to_owned();
    let mut stream = Sse::open(
        server
            .request_as("acme-token", Method::POST, &format!("/v1/leases/{lease}/exec"))
            .json(&json!({"command": "cat", "stdin_open": true})),
    )
    .await;
    let command = stream.until("started").await["id"].as_str().unwrap().to_owned();

    let acmes = [
        ("{lease}", lease.as_str()),
        ("{hold}", &hold),
        ("{command}", &command),
        ("{scope}", "secret"),
        ("{snapshot}", "1"),
        ("{name}", "n"),
    ];
    let reaches_acmes = |path: &str| {
        acmes[..4].iter().any(|(_, id)| path.contains(id))
            && !path.ends_with("secret/exec")
            && !path.ends_with("secret/cancel")
            && !path.ends_with("/import")
            && !path.contains("/tools/")
    };
    let bodies = [
        json!({}),
        json!({"command": "true"}),
        json!({"label": "l"}),
        json!({"signal": 9}),
        json!({"snapshot": 1}),
        json!({"to": "loot"}),
        json!({"code": "1"}),
        json!({"port": 80}),
        json!({"template": "agent"}),
        json!({"from": "a", "to": "b"}),
        json!({"name": "n", "command": "true"}),
        json!({"pattern": "p"}),
        json!({"path": "p", "old": "a", "new": "b"}),
    ];
    for (method, path) in operations(&acmes).into_iter().filter(|(_, path)| reaches_acmes(path)) {
        // Some well-formed request must get as far as the lookup, and none past it.
        let mut statuses = std::collections::BTreeSet::new();
        for (body, query) in bodies
            .iter()
            .map(|body| (body, ""))
            .chain([(&bodies[0], "?path=file"), (&bodies[0], "?pattern=p")])
        {
            statuses.insert(
                Answer::to(
                    server
                        .request_as("zeta-token", method.clone(), &format!("{path}{query}"))
                        .json(body),
                )
                .await
                .status,
            );
        }
        statuses.remove(&400);
        assert_eq!(statuses, [404].into(), "{method} {path}");
    }
    assert_eq!(
        Answer::to(server.request_as("zeta-token", Method::GET, "/v1/scopes")).await.expect(200),
        json!([])
    );
    assert_eq!(server.get("/v1/scopes").await.expect(200), json!([]));
    post("zeta-token", "/v1/gc", json!({})).await.refused(403, "operator_only");
    post("zeta-token", "/v1/leases", json!({"scope": "x", "template": "default"}))
        .await
        .refused(400, "unknown_template");

    let own = keyed("zeta-token").await.expect(201)["id"].as_str().unwrap().to_owned();
    assert_eq!(
        post("zeta-token", &format!("/v1/leases/{own}/exec"), json!({"command": "id -u; ls"}))
            .await
            .expect(200)["stdout"],
        "1000\n"
    );
    assert_eq!(zetas_events.next().await.unwrap().1["scope"], "shared");
    post("zeta-token", "/v1/leases", json!({"scope": "second", "wait_ms": 50}))
        .await
        .refused(409, "scope_busy");
    assert!(rig.cli(&["--tenant", "acme", "ls"]).await.contains("secret"));

    drop(stream);
    Answer::to(server.request_as("acme-token", Method::DELETE, &format!("/v1/holds/{hold}")))
        .await
        .expect(204);
    for (token, lease) in [("acme-token", lease), ("zeta-token", own)] {
        post(token, &format!("/v1/leases/{lease}/release"), json!({})).await.expect(202);
    }
    server.stop(&rig).await;
}

#[tokio::test]
async fn stalled_transfers_use_up_only_their_own_tenants_slots() {
    use futures_util::{StreamExt, stream};
    const SLOTS: usize = 16;
    let rig = Rig::new("tenants.acme.token = 'acme'").await;
    let server = Server::start(&rig).await;
    let acme = |method, path: &str| server.request_as("acme", method, path);
    // More than the sockets' buffers take.
    let big = json!({"command": "yes | head -c 40000000 > big"});
    Answer::to(acme(Method::POST, "/v1/scopes/big/exec").json(&big)).await.expect(200);

    let mut unread = Vec::new();
    for path in ["/v1/scopes/big/snapshots/1/tar", "/v1/scopes/big/snapshots/1/files?path=big"] {
        for _ in 0..SLOTS {
            unread.push(acme(Method::GET, path).send().await.unwrap().error_for_status().unwrap());
        }
        Answer::to(acme(Method::GET, path)).await.refused(429, "exhausted");
    }
    let mut stalled = Vec::new();
    for (path, sent) in [("import", 1), ("exec", 65 << 10)] {
        let request = |number| {
            let body = reqwest::Body::wrap_stream(once(vec![b' '; sent]).chain(stream::pending()));
            Answer::to(acme(Method::POST, &format!("/v1/scopes/s{number}/{path}")).body(body))
        };
        let mut requests: stream::FuturesUnordered<_> = (0..=SLOTS).map(request).collect();
        requests.next().await.unwrap().refused(429, "exhausted");
        stalled.push(requests);
    }

    server.sh("/v1/scopes/own", "echo text > file").await;
    let tar = server.request(Method::GET, "/v1/scopes/own/snapshots/1/tar").send().await.unwrap();
    let import =
        server.request(Method::POST, "/v1/scopes/copy/import").body(tar.bytes().await.unwrap());
    Answer::to(import).await.expect(201);
    drop((unread, stalled));
    until("the slots are free again", async || {
        acme(Method::GET, "/v1/scopes/big/snapshots/1/tar").send().await.unwrap().status() == 200
    })
    .await;
    server.stop(&rig).await;
}

#[tokio::test]
async fn a_chunked_upload_that_is_refused_while_it_is_held_back_can_be_sent_to_its_end() {
    let rig = Rig::new("").await;
    let server = Server::start(&rig).await;
    let lease = server.acquire("a").await;
    let deaf = json!({"command": "exec sleep 600", "stdin_open": true});
    let mut run =
        Sse::open(server.request(Method::POST, &format!("{lease}/exec")).json(&deaf)).await;
    let command = format!("/v1/commands/{}", run.until("started").await["id"].as_str().unwrap());

    let (address, token) = (server.url.trim_start_matches("http://"), &server.token);
    let mut socket = TcpStream::connect(address).await.unwrap();
    let mut body = tokio::io::repeat(0).take(64 << 20);
    let head = format!(
        "POST {command}/stdin HTTP/1.1\r\nHost: {address}\r\nAuthorization: Bearer {token}\r\nTransfer-Encoding: chunked\r\n\r\n{:x}\r\n",
        body.limit()
    );
    socket.write_all(head.as_bytes()).await.unwrap();
    // Until every buffer on the way is full.
    while let Ok(sent) = timeout(Duration::from_millis(300), socket.write(&[0; 1 << 16])).await {
        body.set_limit(body.limit() - sent.unwrap() as u64);
    }
    server.post(&format!("{command}/signal"), json!({"signal": 9})).await.expect(204);

    // Most clients read nothing before they have sent it all.
    let rest = timeout(PATIENCE, tokio::io::copy(&mut body, &mut socket)).await;
    rest.expect("the server has stopped reading").unwrap();
    socket.write_all(b"\r\n0\r\n\r\n").await.unwrap();
    let mut status = [0; 10];
    socket.read_exact(&mut status).await.unwrap();
    assert_eq!(&status, b"HTTP/1.1 4");
    server.release(&lease).await;
    server.stop(&rig).await;
}
