//! The commands' end of the HTTP API.

use std::time::Duration;

use bytes::BytesMut;
use holdover_actors::Scope;
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use reqwest::header::{ACCEPT, AUTHORIZATION, HeaderMap, HeaderValue};
use reqwest::{Method, RequestBuilder, Response, Url};
use serde::de::DeserializeOwned;
use tokio_tungstenite::WebSocketStream;
use tokio_tungstenite::tungstenite::protocol::Role;

use super::progress::Progress;
use super::{Failure, Outcome, Signals, say};
use crate::model::{Error, root_cause};
use crate::server::rest::wire::{self, Encoding};
use crate::settings::Secret;

/// The longest that the API lets a request wait.
const A_DAY: Duration = Duration::from_secs(24 * 60 * 60);

/// A lease never expires under a call, so this only bounds how long a killed command keeps its scope.
const LEASE_TTL: Duration = Duration::from_secs(20);

const MAX_EVENT: usize = 16 << 20;

pub type Socket = WebSocketStream<reqwest::Upgraded>;

#[derive(Clone)]
pub struct Client {
    http: reqwest::Client,
    base: String,
}

/// A name as one segment of a path.
pub fn segment(name: &str) -> Outcome<String> {
    // No escape keeps these from being taken for steps in the path.
    if matches!(name, "" | "." | "..") {
        return Err(Failure::Other(format!("{name:?} is not a name")));
    }
    Ok(utf8_percent_encode(name, NON_ALPHANUMERIC).to_string())
}

pub fn scope_path(scope: &str, rest: &str) -> Outcome<String> {
    scope.parse::<Scope>().map_err(Error::from)?;
    Ok(format!("/v1/scopes/{}{rest}", segment(scope)?))
}

pub fn millis(time: Duration) -> u64 {
    u64::try_from(time.as_millis()).unwrap_or(u64::MAX)
}

impl Client {
    pub fn is_local(url: &str) -> bool {
        let is_loopback = |host: &str| {
            host == "localhost"
                || host
                    .trim_matches(['[', ']'])
                    .parse::<std::net::IpAddr>()
                    .is_ok_and(|address| address.is_loopback())
        };
        Url::parse(url).is_ok_and(|url| url.host_str().is_some_and(is_loopback))
    }

    pub fn new(url: &str, token: &Secret) -> Outcome<Self> {
        if !matches!(Url::parse(url).as_ref().map(Url::scheme), Ok("http" | "https")) {
            return Err(Failure::Other("HOLDOVER_URL must look like http://127.0.0.1:7878".into()));
        }
        let mut credentials = HeaderValue::try_from(format!("Bearer {}", token.expose()))
            .map_err(|_| Failure::Other("the token must be printable ASCII".into()))?;
        credentials.set_sensitive(true);
        let builder = reqwest::Client::builder()
            .default_headers(HeaderMap::from_iter([(AUTHORIZATION, credentials)]))
            .connect_timeout(Duration::from_secs(10));
        let builder = if Self::is_local(url) { builder.no_proxy() } else { builder };
        // Reading the system's certificates takes time, and fails where there are none.
        let builder = if url.starts_with("http:") { builder.tls_certs_only([]) } else { builder };
        crate::support::tls::prepare();
        let http = builder.build().map_err(|error| {
            Failure::Other(format!("cannot make an HTTP client: {}", root_cause(&error)))
        })?;
        Ok(Self { http, base: url.trim_end_matches('/').to_owned() })
    }

    pub fn request(&self, method: Method, path: &str) -> RequestBuilder {
        self.http.request(method, format!("{}{path}", self.base))
    }

    pub fn get(&self, path: &str) -> RequestBuilder {
        self.request(Method::GET, path)
    }

    pub fn post(&self, path: &str) -> RequestBuilder {
        self.request(Method::POST, path)
    }

    pub async fn socket(&self, path: &str) -> Outcome<Socket> {
        let key = Encoding::Base64.encode(uuid::Uuid::new_v4().as_bytes());
        let headers = [
            ("connection", "upgrade"),
            ("upgrade", "websocket"),
            ("sec-websocket-version", "13"),
            ("sec-websocket-key", &key),
        ];
        let request = headers
            .into_iter()
            .fold(self.get(path), |request, (name, value)| request.header(name, value));
        let stream = request.fetch().await?.upgrade().await.map_err(broken)?;
        Ok(WebSocketStream::from_raw_socket(stream, Role::Client, None).await)
    }

    /// Acquires the scope, runs `work` with its lease's path, and waits for the save, however
    /// `work` ends.
    pub async fn turn<T>(
        &self,
        scope: &str,
        options: TurnOptions,
        signals: &mut Signals,
        work: impl AsyncFnOnce(&str, &mut Signals) -> Outcome<T>,
    ) -> Outcome<T> {
        let status = scope_path(scope, "")?;
        if options.must_exist {
            self.get(&status).fetch().await?;
        }
        let progress = Progress::follow(self, scope).await?;
        let wait_ms = Some(millis(options.wait.unwrap_or(A_DAY).min(A_DAY)));
        let request = wire::AcquireRequest {
            scope: (!options.container).then(|| scope.into()),
            container: options.container.then(|| scope.into()),
            template: options.template,
            wait_ms,
            ttl_ms: Some(millis(LEASE_TTL)),
            env: None,
        };
        let acquire = async {
            tokio::select! {
                lease = self.post("/v1/leases").json(&request).answer::<wire::Lease>() => lease,
                never = self.mention_waiting(&status) => never,
            }
        };
        let lease = signals.interrupt(acquire).await?;
        progress.clear();
        if lease.took_over {
            say(format_args!(
                "{scope} goes on from its last snapshot, because the replica that had it is out of touch"
            ));
        }
        if lease.unsaved {
            say(format_args!(
                "{scope} has changes that could not be saved so far; `holdover ls` says why"
            ));
        }
        let path = format!("/v1/leases/{}", segment(&lease.id)?);
        let outcome = work(&path, signals).await;
        let saved = signals
            .insist(
                self.post(&format!("{path}/release"))
                    .query(&wire::ReleaseQuery { wait: true })
                    .answer::<wire::Receipt>(),
            )
            .await;
        progress.clear();
        match (outcome, saved) {
            (outcome, Ok(wire::Receipt { skipped, .. })) => {
                if skipped > 0 {
                    say(format_args!(
                        "{scope} was saved without {skipped} socket(s), device(s) or attribute(s), which no snapshot can hold"
                    ));
                }
                outcome
            }
            (Err(lost), Err(_)) if lost.code() == "sandbox_lost" => Err(lost),
            (Err(failed @ (Failure::Refused(_) | Failure::Other(_))), Err(failure)) => {
                Err(Failure::Other(format!("{failed}; and {scope} was not saved: {failure}")))
            }
            (_, Err(failure)) => Err(Failure::Other(format!("{scope} was not saved: {failure}"))),
        }
    }

    /// Never ends.
    async fn mention_waiting<T>(&self, status: &str) -> T {
        tokio::time::sleep(Duration::from_secs(2)).await;
        let is_anothers = |scope: &wire::Scope| {
            scope.waiting > 0 || (scope.state == "starting" && scope.container.is_some())
        };
        if let Some(scope) = self.get(status).answer::<wire::Scope>().await.ok().filter(is_anothers)
        {
            say(format_args!("waiting for {}, which is in use", scope.scope));
        }
        std::future::pending().await
    }
}

#[derive(Default)]
pub struct TurnOptions {
    pub template: Option<String>,
    pub wait: Option<Duration>,
    /// Whether to fail instead of making a new scope.
    pub must_exist: bool,
    /// Whether the name is that of the user's own container.
    pub container: bool,
}

pub fn broken(error: reqwest::Error) -> Failure {
    let server = error.url().map_or("the server".into(), |url| url.origin().ascii_serialization());
    Failure::Other(match error.is_connect() {
        true => format!(
            "cannot reach {server}: {}; check that `holdover serve` is running, and HOLDOVER_URL",
            root_cause(&error)
        ),
        false => format!("the exchange with {server} broke off: {}", root_cause(&error)),
    })
}

/// Sends a request, and turns a problem into a failure.
pub trait Fetch: Sized {
    async fn fetch(self) -> Outcome<Response>;

    async fn events(self) -> Outcome<EventStream>;

    async fn answer<T: DeserializeOwned>(self) -> Outcome<T> {
        self.fetch().await?.json().await.map_err(broken)
    }
}

impl Fetch for RequestBuilder {
    async fn fetch(self) -> Outcome<Response> {
        let response = self.send().await.map_err(broken)?;
        let status = response.status();
        if status.is_success() || status == reqwest::StatusCode::SWITCHING_PROTOCOLS {
            return Ok(response);
        }
        Err(response.json().await.map_or_else(
            |_| {
                Failure::Other(format!(
                    "the server answered {status}, and is not Holdover; check HOLDOVER_URL"
                ))
            },
            Failure::Refused,
        ))
    }

    async fn events(self) -> Outcome<EventStream> {
        Ok(EventStream {
            response: self.header(ACCEPT, "text/event-stream").fetch().await?,
            buffer: BytesMut::new(),
            searched: 0,
        })
    }
}

/// Server-sent events, as Holdover writes them.
pub struct EventStream {
    response: Response,
    buffer: BytesMut,
    /// How much of `buffer` is known to hold no whole event.
    searched: usize,
}

pub struct Sent {
    pub name: String,
    pub data: String,
}

impl Sent {
    pub fn parse<T: DeserializeOwned>(&self) -> Outcome<T> {
        serde_json::from_str(&self.data).map_err(|error| {
            Failure::Other(format!(
                "the server sent a `{}` event that makes no sense: {error}",
                self.name
            ))
        })
    }
}

impl EventStream {
    /// An `error` event is a failure, and so is the end of the stream. It is safe to cancel.
    pub async fn next(&mut self) -> Outcome<Sent> {
        loop {
            let Some(end) = memchr::memmem::find(&self.buffer[self.searched..], b"\n\n") else {
                self.searched = self.buffer.len().saturating_sub(1);
                let chunk = self
                    .response
                    .chunk()
                    .await
                    .map_err(broken)?
                    .filter(|_| self.buffer.len() < MAX_EVENT);
                self.buffer.extend_from_slice(
                    &chunk.ok_or_else(|| {
                        Failure::Other("the server ended its stream early".into())
                    })?,
                );
                continue;
            };
            let event = self.buffer.split_to(std::mem::take(&mut self.searched) + end + 2);
            let text = String::from_utf8_lossy(&event);
            if let Some((name, data)) =
                text.strip_prefix("event: ").and_then(|rest| rest.trim_end().split_once("\ndata: "))
            {
                let sent = Sent { name: name.to_owned(), data: data.to_owned() };
                return if name == "error" {
                    Err(Failure::Refused(sent.parse()?))
                } else {
                    Ok(sent)
                };
            }
        }
    }
}
