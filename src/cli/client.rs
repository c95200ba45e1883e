//! The HTTP client that the commands share.

use std::time::Duration;

use bytes::BytesMut;
use holdover_actors::Scope;
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use reqwest::header::{ACCEPT, AUTHORIZATION, HeaderMap, HeaderValue};
use reqwest::{RequestBuilder, Response, Url};
use serde::de::DeserializeOwned;
use tokio_tungstenite::WebSocketStream;
use tokio_tungstenite::tungstenite::protocol::Role;

use super::{Failure, Outcome};
use crate::model::{Error, root_cause};
use crate::server::rest::wire::Encoding;
use crate::settings::Secret;

const MAX_EVENT: usize = 16 << 20;

pub type Socket = WebSocketStream<reqwest::Upgraded>;

/// Makes requests under one URL: the server's, or that of a scope, a lease or the like.
#[derive(Clone)]
pub struct Client {
    http: reqwest::Client,
    base: String,
}

pub fn millis(time: Duration) -> u64 {
    u64::try_from(time.as_millis()).unwrap_or(u64::MAX)
}

impl Client {
    pub fn is_local(url: &str) -> bool {
        Url::parse(url).is_ok_and(|url| crate::server::is_loopback(&url))
    }

    pub fn new(url: &str, token: &Secret) -> Outcome<Self> {
        if !matches!(Url::parse(url).as_ref().map(Url::scheme), Ok("http" | "https")) {
            return Err(failure!("HOLDOVER_URL must look like http://127.0.0.1:7878"));
        }
        let mut credentials = HeaderValue::try_from(format!("Bearer {}", token.expose()))
            .map_err(|_| failure!("the token must be printable ASCII"))?;
        credentials.set_sensitive(true);
        let builder = reqwest::Client::builder()
            .default_headers(HeaderMap::from_iter([(AUTHORIZATION, credentials)]))
            .connect_timeout(Duration::from_secs(10));
        let builder = if Self::is_local(url) { builder.no_proxy() } else { builder };
        // Reading the system's certificates takes time, and fails where there are none.
        let builder = if url.starts_with("http:") { builder.tls_certs_only([]) } else { builder };
        crate::support::tls::prepare();
        let http = builder
            .build()
            .map_err(|error| failure!("cannot make an HTTP client: {}", root_cause(&error)))?;
        Ok(Self { http, base: url.trim_end_matches('/').to_owned() })
    }

    /// A client for the member `name` of a collection, such as `processes`.
    pub fn at(&self, collection: &str, name: &str) -> Outcome<Self> {
        // Even when they are escaped, a URL takes these for steps in the path.
        if matches!(name, "" | "." | "..") {
            return Err(failure!("{name:?} is not a name"));
        }
        let name = utf8_percent_encode(name, NON_ALPHANUMERIC);
        Ok(Self { http: self.http.clone(), base: format!("{}/{collection}/{name}", self.base) })
    }

    pub fn scope(&self, scope: &str) -> Outcome<Self> {
        scope.parse::<Scope>().map_err(Error::from)?;
        self.at("v1/scopes", scope)
    }

    pub fn get(&self, path: &str) -> RequestBuilder {
        self.http.get(self.base.clone() + path)
    }

    pub fn post(&self, path: &str) -> RequestBuilder {
        self.http.post(self.base.clone() + path)
    }

    pub fn put(&self, path: &str) -> RequestBuilder {
        self.http.put(self.base.clone() + path)
    }

    pub fn delete(&self, path: &str) -> RequestBuilder {
        self.http.delete(self.base.clone() + path)
    }

    pub async fn socket(&self, path: &str) -> Outcome<Socket> {
        let key = Encoding::Base64.encode(uuid::Uuid::new_v4().as_bytes());
        let request = self.get(path).header("connection", "upgrade").header("upgrade", "websocket");
        let request =
            request.header("sec-websocket-version", "13").header("sec-websocket-key", key);
        let stream = request.fetch().await?.upgrade().await.map_err(broken)?;
        Ok(WebSocketStream::from_raw_socket(stream, Role::Client, None).await)
    }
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

    async fn done(self) -> Outcome {
        self.fetch().await.map(drop)
    }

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
        let foreign =
            |_| failure!("the server answered {status}, and is not Holdover; check HOLDOVER_URL");
        Err(response.json().await.map_or_else(foreign, Failure::Refused))
    }

    async fn events(self) -> Outcome<EventStream> {
        let response = self.header(ACCEPT, "text/event-stream").fetch().await?;
        Ok(EventStream { response, buffer: BytesMut::new(), searched: 0 })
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
            failure!("the server sent a `{}` event that cannot be read: {error}", self.name)
        })
    }
}

impl EventStream {
    /// An `error` event is a failure, and so is the end of the stream. It is safe to cancel.
    pub async fn next(&mut self) -> Outcome<Sent> {
        loop {
            let Some(end) = memchr::memmem::find(&self.buffer[self.searched..], b"\n\n") else {
                self.searched = self.buffer.len().saturating_sub(1);
                let chunk = self.response.chunk().await.map_err(broken)?;
                let Some(chunk) = chunk.filter(|_| self.buffer.len() < MAX_EVENT) else {
                    return Err(failure!("the server ended its stream early"));
                };
                self.buffer.extend_from_slice(&chunk);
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
