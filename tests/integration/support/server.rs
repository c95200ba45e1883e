//! A real server process, and a client for it.

use std::process::ExitStatus;

use reqwest::{Method, RequestBuilder, Response};
use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::process::{Child, Command};
use tokio::sync::watch;
use tokio_tungstenite::WebSocketStream;

use super::{PATIENCE, Rig};

#[allow(deprecated, reason = "reqwest wants a provider even for plain HTTP")]
pub fn client() -> reqwest::Client {
    drop(rustls::crypto::ring::default_provider().install_default());
    reqwest::Client::builder().no_proxy().tls_certs_only([]).build().unwrap()
}

pub struct Server {
    pub process: Child,
    pub url: String,
    pub token: String,
    pub client: reqwest::Client,
    pub log: watch::Receiver<String>,
}

#[derive(Debug)]
pub struct Answer {
    pub status: u16,
    pub body: Value,
}

impl Answer {
    pub async fn to(request: RequestBuilder) -> Self {
        Self::try_to(request).await.unwrap()
    }

    pub async fn try_to(request: RequestBuilder) -> reqwest::Result<Self> {
        let response = request.send().await?;
        let (status, text) = (response.status().as_u16(), response.text().await?);
        Ok(Self { status, body: serde_json::from_str(&text).unwrap_or(Value::String(text)) })
    }

    #[track_caller]
    pub fn expect(self, status: u16) -> Value {
        assert_eq!(self.status, status, "{}", self.body);
        self.body
    }

    /// Checks that it is this problem, and gives its detail.
    #[track_caller]
    pub fn refused(self, status: u16, code: &str) -> String {
        assert_eq!(
            (self.status, self.body["code"].as_str()),
            (status, Some(code)),
            "{}",
            self.body
        );
        self.body["detail"].as_str().unwrap().to_owned()
    }
}

impl Server {
    pub async fn start(rig: &Rig) -> Self {
        Self::spawn(rig.command(&["serve", "--log-format", "json"])).await.with_token_of(rig)
    }

    pub fn with_token_of(self, rig: &Rig) -> Self {
        Self {
            token: std::fs::read_to_string(rig.path("data/token")).unwrap().trim().to_owned(),
            ..self
        }
    }

    /// Starts a program that logs its URL once it listens.
    pub async fn spawn(mut command: Command) -> Self {
        let mut process = command.spawn().unwrap();
        let mut lines = BufReader::new(process.stderr.take().unwrap()).lines();
        let (sender, log) = watch::channel(String::new());
        tokio::spawn(async move {
            while let Ok(Some(line)) = lines.next_line().await {
                sender.send_modify(|log| log.extend([&line, "\n"]));
            }
        });
        let mut server =
            Self { process, url: String::new(), token: String::new(), client: client(), log };
        let log = server.until_logged("http://").await;
        server.url = log[log.find("http://").unwrap()..].split('"').next().unwrap().to_owned();
        server
    }

    pub fn log(&self) -> String {
        self.log.borrow().clone()
    }

    pub async fn until_logged(&self, text: &str) -> String {
        let mut log = self.log.clone();
        let found = tokio::time::timeout(PATIENCE, log.wait_for(|log| log.contains(text)))
            .await
            .is_ok_and(|found| found.is_ok());
        assert!(found, "{text:?} was never logged: {}", self.log());
        self.log()
    }

    pub fn request_as(&self, token: &str, method: Method, path: &str) -> RequestBuilder {
        self.client.request(method, format!("{}{path}", self.url)).bearer_auth(token)
    }

    pub fn request(&self, method: Method, path: &str) -> RequestBuilder {
        self.request_as(&self.token, method, path)
    }

    pub async fn get(&self, path: &str) -> Answer {
        Answer::to(self.request(Method::GET, path)).await
    }

    pub async fn delete(&self, path: &str) -> Answer {
        Answer::to(self.request(Method::DELETE, path)).await
    }

    pub async fn post(&self, path: &str, body: Value) -> Answer {
        Answer::to(self.request(Method::POST, path).json(&body)).await
    }

    pub async fn put(&self, path: &str, body: impl Into<reqwest::Body>) -> Answer {
        Answer::to(self.request(Method::PUT, path).body(body)).await
    }

    pub async fn socket(&self, path: &str) -> WebSocketStream<reqwest::Upgraded> {
        upgrade(self.request(Method::GET, path)).await
    }

    /// Gives the lease's path.
    pub async fn acquire(&self, scope: &str) -> String {
        format!(
            "/v1/leases/{}",
            self.post("/v1/leases", json!({"scope": scope})).await.expect(201)["id"]
                .as_str()
                .unwrap()
        )
    }

    /// Gives the hold's path.
    pub async fn hold(&self, lease: &str, label: &str) -> String {
        format!(
            "/v1/holds/{}",
            self.post(&format!("{lease}/holds"), json!({"label": label})).await.expect(201)["id"]
                .as_str()
                .unwrap()
        )
    }

    pub async fn release(&self, lease: &str) -> Value {
        self.post(&format!("{lease}/release?wait=true"), json!({})).await.expect(200)
    }

    /// Runs shell text through a lease, a hold or a scope. It must succeed.
    pub async fn sh(&self, through: &str, text: &str) -> String {
        let answer =
            self.post(&format!("{through}/exec"), json!({"command": text})).await.expect(200);
        assert_eq!(answer["exit_code"], 0, "{text}: {answer}");
        answer["stdout"].as_str().unwrap().trim_end().to_owned()
    }

    pub async fn until_status(&self, scope: &str, field: &str, value: impl Into<Value>) {
        let value = value.into();
        super::until(&format!("{scope} has {field} {value}"), async || {
            self.get(&format!("/v1/scopes/{scope}")).await.body[field] == value
        })
        .await;
    }

    pub async fn terminate(mut self) -> ExitStatus {
        super::signal(&self.process, "TERM").await;
        self.process.wait().await.unwrap()
    }

    /// Stops it, and checks that it has saved everything and left nothing.
    pub async fn stop(self, rig: &Rig) {
        let log = self.log.clone();
        assert!(self.terminate().await.success(), "{}", *log.borrow());
        rig.assert_nothing_left().await;
    }

    pub async fn kill(mut self) {
        self.process.kill().await.unwrap();
    }
}

pub async fn upgrade(request: RequestBuilder) -> WebSocketStream<reqwest::Upgraded> {
    let request = request
        .header("connection", "upgrade")
        .header("upgrade", "websocket")
        .header("sec-websocket-version", "13")
        .header("sec-websocket-key", "AAAAAAAAAAAAAAAAAAAAAA==");
    let response = request.send().await.unwrap();
    assert_eq!(response.status(), 101);
    let role = tokio_tungstenite::tungstenite::protocol::Role::Client;
    WebSocketStream::from_raw_socket(response.upgrade().await.unwrap(), role, None).await
}

/// A number from a process's `/proc/PID/status`, such as `VmHWM` in KiB.
pub fn proc_status(status: &str, field: &str) -> u64 {
    status
        .lines()
        .find_map(|line| {
            line.strip_prefix(field)?.strip_prefix(':')?.split_whitespace().next()?.parse().ok()
        })
        .unwrap()
}

pub struct Sse(Response, Vec<u8>);

impl Sse {
    pub async fn open(request: RequestBuilder) -> Self {
        Self(
            request
                .header("accept", "text/event-stream")
                .send()
                .await
                .unwrap()
                .error_for_status()
                .unwrap(),
            Vec::new(),
        )
    }

    pub async fn next(&mut self) -> Option<(String, Value)> {
        loop {
            let Some(end) = memchr::memmem::find(&self.1, b"\n\n") else {
                self.1.extend(self.0.chunk().await.unwrap()?);
                continue;
            };
            let event = String::from_utf8(self.1.drain(..end + 2).collect()).unwrap();
            if let Some((name, data)) =
                event.strip_prefix("event: ").and_then(|rest| rest.split_once("\ndata: "))
            {
                return Some((name.to_owned(), serde_json::from_str(data).unwrap()));
            }
        }
    }

    /// The data of the next event of this name.
    pub async fn until(&mut self, name: &str) -> Value {
        loop {
            let (found, data) =
                self.next().await.unwrap_or_else(|| panic!("the stream ended before `{name}`"));
            if found == name {
                return data;
            }
        }
    }
}
