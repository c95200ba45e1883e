//! The Model Context Protocol, on both transports.

use std::process::Stdio;

use reqwest::{Method, RequestBuilder};
use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader, Lines};
use tokio::process::{Child, ChildStdout};

use crate::support::*;

const GATED: &str = "echo $$ > begun; until [ -e go ]; do sleep 0.05; done; echo whole";

fn initialize() -> Value {
    let client = json!({"name": "test", "version": "1"});
    let params = json!({"protocolVersion": "2025-06-18", "capabilities": {}, "clientInfo": client});
    json!({"jsonrpc": "2.0", "id": 0, "method": "initialize", "params": params})
}

fn run(command: &str) -> Value {
    let params = json!({"name": "run", "arguments": {"command": command}});
    json!({"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": params})
}

fn text_of(message: &Value) -> &str {
    message["result"]["content"][0]["text"].as_str().unwrap_or_else(|| panic!("{message}"))
}

fn post(server: &Server, message: &Value) -> RequestBuilder {
    let request = server.request(Method::POST, "/mcp?scope=m");
    request.header("accept", "application/json, text/event-stream").json(message)
}

/// `holdover mcp`, after the handshake.
struct Session(Child, Lines<BufReader<ChildStdout>>);

impl Session {
    async fn start(rig: &Rig) -> Self {
        let mut child =
            rig.command(&["mcp", "--scope", "m"]).stdin(Stdio::piped()).spawn().unwrap();
        let output = BufReader::new(child.stdout.take().unwrap()).lines();
        let mut session = Self(child, output);
        session.send(initialize()).await;
        session.next().await;
        session.send(json!({"jsonrpc": "2.0", "method": "notifications/initialized"})).await;
        session
    }

    async fn send(&mut self, message: Value) {
        self.0.stdin.as_mut().unwrap().write_all(format!("{message}\n").as_bytes()).await.unwrap();
    }

    async fn next(&mut self) -> Value {
        let line =
            tokio::time::timeout(PATIENCE, self.1.next_line()).await.expect("no message came");
        serde_json::from_str(&line.unwrap().unwrap()).unwrap()
    }

    async fn end(mut self) {
        assert!(self.0.wait().await.unwrap().success());
    }
}

/// Waits until [`GATED`] runs, and gives its container.
async fn until_begun(server: &Server) -> String {
    server.until_status("m", "state", "leased").await;
    let container =
        server.get("/v1/scopes/m").await.expect(200)["container"].as_str().unwrap().to_owned();
    until("it has begun", async || {
        docker(&["exec", &container, "ls", "/workspace"]).await.contains("begun")
    })
    .await;
    container
}

#[tokio::test]
async fn commands_run_in_bash_where_there_is_one() {
    const BASHISMS: &str =
        "echo 'words=(a b)' > env; source ./env; [[ ${words[1]} == b ]] && echo bash";
    let rig = Rig::on(DEBIAN, "").await;
    let server = Server::start(&rig).await;
    let call = async |user: &str, tool: &str, arguments: Value| {
        let path = format!("/v1/scopes/{user}/tools/{tool}?template={user}");
        server.post(&path, arguments).await.expect(200)["text"].as_str().unwrap().to_owned()
    };
    for user in USERS {
        let text = call(user, "run", json!({"command": BASHISMS, "timeout_seconds": "60"})).await;
        assert_eq!(text, "bash\n[the command exited with 0]");
        let service = format!("{BASHISMS} >> started; exec sleep 600");
        call(user, "services", json!({"action": "start", "name": "web", "command": service})).await;
        for starts in [1, 2] {
            let wait = format!("until [ $(cat started | wc -l) = {starts} ]; do sleep 0.05; done");
            server.sh(&format!("/v1/scopes/{user}"), &wait).await;
            server.post(&format!("/v1/scopes/{user}/stop"), json!({})).await.expect(204);
        }
    }
    call("default", "services", json!({"action": "stop", "name": "web"})).await;
    call("default", "run", json!({"command": "rm $(command -v bash)"})).await;
    let text = call("default", "run", json!({"command": "no-such-program"})).await;
    assert!(text.ends_with("exited with 127]\n[the shell is /bin/sh, not bash]"), "{text}");
    server.stop(&rig).await;
}

#[tokio::test]
async fn a_page_of_another_origin_is_refused() {
    let rig = Rig::new("").await;
    let server = Server::start(&rig).await;
    let from = |origin: &str| Answer::to(post(&server, &initialize()).header("origin", origin));
    from("https://other.example").await.refused(403, "permission_denied");
    from(&server.url).await.expect(200);
    server.stop(&rig).await;
}

#[tokio::test]
async fn over_http_a_client_can_cancel_its_own_call_and_no_other() {
    let rig = Rig::new("").await;
    let server = Server::start(&rig).await;
    let connect = async || {
        post(&server, &initialize()).send().await.unwrap().headers()["mcp-session-id"].clone()
    };
    let (own, other) = (connect().await, connect().await);
    let cancel =
        json!({"jsonrpc": "2.0", "method": "notifications/cancelled", "params": {"requestId": 1}});
    let sent = |message: &Value, session: Option<_>| {
        let request = post(&server, message);
        Answer::to(
            session.into_iter().fold(request, |request, id: &reqwest::header::HeaderValue| {
                request.header("mcp-session-id", id)
            }),
        )
    };
    for (caller, canceller, outcome) in [
        (Some(&own), Some(&other), "whole"),
        (Some(&own), Some(&own), "cancelled"),
        (None, None, "cancelled"),
    ] {
        let interfere = async {
            let container = until_begun(&server).await;
            sent(&cancel, canceller).await.expect(202);
            if outcome == "whole" {
                docker(&["exec", &container, "touch", "/workspace/go"]).await;
            }
        };
        let both = async { tokio::join!(sent(&run(GATED), caller), interfere) };
        let answer =
            tokio::time::timeout(PATIENCE, both).await.expect("the call went on").0.expect(200);
        assert!(text_of(&answer).contains(outcome), "{answer}");
        server.sh("/v1/scopes/m", "! kill -0 $(cat begun) && rm -f begun go").await;
    }
    server.stop(&rig).await;
}

#[tokio::test]
async fn a_long_call_reports_progress_on_both_transports() {
    let rig = Rig::new("").await;
    let server = Server::start(&rig).await;
    let mut call = run(GATED);
    call["params"]["_meta"] = json!({"progressToken": "t"});
    let open_gate =
        async || docker(&["exec", &until_begun(&server).await, "touch", "/workspace/go"]).await;

    let mut session = Session::start(&rig).await;
    session.send(call.clone()).await;
    let (first, second) = (session.next().await, session.next().await);
    assert_eq!(
        json!([first["method"], first["params"]["progressToken"]]),
        json!(["notifications/progress", "t"])
    );
    assert!(second["params"]["progress"].as_f64() > first["params"]["progress"].as_f64());
    open_gate().await;
    while session.next().await["id"] != 1 {}
    session.end().await;
    server.sh("/v1/scopes/m", "rm begun go").await;

    let response = post(&server, &call).timeout(PATIENCE).send().await.unwrap();
    open_gate().await;
    let events = response.text().await.unwrap();
    let messages: Vec<Value> = events
        .lines()
        .filter_map(|line| line.strip_prefix("data: "))
        .map(|data| serde_json::from_str(data).unwrap())
        .collect();
    assert_eq!(messages[0]["params"]["progressToken"], "t");
    assert!(text_of(messages.last().unwrap()).starts_with("whole\n"));
    server.stop(&rig).await;
}

#[tokio::test]
async fn what_a_command_left_running_keeps_no_container() {
    let rig = Rig::new("").await;
    let mut session = Session::start(&rig).await;
    session.send(run("sleep 900 & echo saved > words")).await;
    assert!(text_of(&session.next().await).contains("left running"));
    session.end().await;
    rig.assert_nothing_left().await;
    assert_eq!(rig.cli(&["cat", "m:/workspace/words"]).await, "saved\n");
}

#[tokio::test]
async fn a_service_that_fails_is_restarted_and_a_command_is_not() {
    let rig = Rig::new("").await;
    let server = Server::start(&rig).await;
    let call = async |tool: &str, arguments: Value| {
        server.post(&format!("/v1/scopes/m/tools/{tool}"), arguments).await.expect(200)
    };
    call("run", json!({"command": "echo run >> runs; sleep 0.3 & exit 1"})).await;
    call(
        "services",
        json!({"action": "start", "name": "bad", "command": "echo run >> starts; exit 1"}),
    )
    .await;
    server.sh("/v1/scopes/m", "until [ $(cat starts | wc -l) -ge 3 ]; do sleep 0.05; done").await;
    let logs = call("services", json!({"action": "logs", "name": "bad"})).await;
    assert!(logs["text"].as_str().unwrap().contains("restart"), "{logs}");
    assert_eq!(server.sh("/v1/scopes/m", "cat runs").await, "run");
    call("services", json!({"action": "stop", "name": "bad"})).await;
    server.stop(&rig).await;
}
