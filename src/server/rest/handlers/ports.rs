//! The HTTP proxy and the WebSocket tunnel to a sandbox's ports.

use actix_web::http::header::{self, HeaderValue};
use actix_web::web;
use actix_ws::AggregatedMessage;
use futures_util::TryStreamExt;
use tokio::io::AsyncWriteExt;
use tokio_util::io::ReaderStream;

use crate::model::{Error, Result};
use crate::server::rest::socket::Socket;
use crate::server::sessions::{Answer, Request, denied, invalid, relay};

/// Without `allow-same-origin`, the page gets an origin of its own that matches nothing.
const CONFINED: &str =
    "sandbox allow-scripts allow-forms allow-popups allow-modals allow-downloads";

fn port(request: &Request) -> Answer<u16> {
    request.segment("port").parse().map_err(|_| invalid("a port is a number between 1 and 65535"))
}

/// The caller's credentials, under the names that gateways and their proxies commonly give them.
fn is_credential(name: &str) -> bool {
    matches!(name, "authorization" | "cookie" | "cf-access-jwt-assertion")
        || name.starts_with("holdover-")
        || (name.starts_with("x-")
            && ["auth", "token", "key", "jwt", "oidc", "secret", "session"]
                .iter()
                .any(|word| name.contains(word)))
}

/// Headers that would act on the API's whole origin, or on a proxy in front of it.
fn acts_on_the_origin(name: &str) -> bool {
    matches!(
        name,
        "location"
            | "refresh"
            | "set-cookie"
            | "set-cookie2"
            | "clear-site-data"
            | "service-worker-allowed"
            | "strict-transport-security"
            | "alt-svc"
            | "nel"
            | "report-to"
            | "www-authenticate"
            | "access-control-allow-credentials"
            | "x-accel-redirect"
            | "x-sendfile"
    ) || name.starts_with("holdover-")
}

/// Where a redirect leads, under `prefix`. A client follows it with its token, so it must never
/// lead to the API itself.
fn confine(location: &str, prefix: &str, target: &str, port: u16) -> Option<HeaderValue> {
    let asked = url::Url::parse(&format!("http://localhost:{port}{target}")).ok()?;
    let to = asked.join(location).ok().filter(|to| to.origin() == asked.origin())?;
    let path = &to[url::Position::BeforePath..];
    // An app that knows its prefix has added it already.
    let path = path.strip_prefix(prefix).filter(|rest| rest.starts_with('/')).unwrap_or(path);
    format!("{prefix}{path}").parse().ok()
}

pub async fn proxy(request: Request, payload: web::Payload) -> Answer {
    let (port, http) = (port(&request)?, &request.http);
    let steps = http.match_info().get("rest").map_or(0, |rest| rest.matches('/').count() + 1);
    let (prefix, rest) = relay::split_path(http, steps);
    let query = http.uri().query().map_or(String::new(), |query| format!("?{query}"));
    let target = format!("/{}{query}", rest.strip_prefix('/').unwrap_or(rest));
    let is_kept =
        |name: &str| !is_credential(name) && !matches!(name, "host" | "x-forwarded-prefix");
    let head = relay::head(http, &target, is_kept).header("x-forwarded-prefix", prefix);
    let head = head.header("host", format!("localhost:{port}"));
    let tunnel = request.holdover().connect(&request.runnable_scope().await?, port).await?;
    let failed = |error: relay::Failure| Error::PortFailed(crate::model::root_cause(&*error));
    let relayed = relay::send(tunnel, head, http, payload.into_inner()).await.map_err(failed)?;
    let location = relayed.header("location").map(|to| confine(to, prefix, &target, port));
    let mut response = relayed.respond(|name| !acts_on_the_origin(name)).await.map_err(failed)?;
    if response.status().is_redirection() && location == Some(None) {
        let why = "it redirects to somewhere else than itself, which the proxy does not allow";
        return Err(Error::PortFailed(why.into()).into());
    }
    let headers = response.headers_mut();
    if let Some(Some(location)) = location {
        headers.insert(header::LOCATION, location);
    }
    headers.append(header::CONTENT_SECURITY_POLICY, HeaderValue::from_static(CONFINED));
    headers.insert(header::X_CONTENT_TYPE_OPTIONS, HeaderValue::from_static("nosniff"));
    Ok(response)
}

/// Bytes go in binary messages, and an empty one ends its direction.
pub async fn tunnel(request: Request, payload: web::Payload) -> Answer {
    // Any site may open a WebSocket, and a browser would add the user's cookies or password.
    let headers = request.http.headers();
    let has_token = headers
        .get(header::AUTHORIZATION)
        .is_some_and(|value| value.as_bytes().starts_with(b"Bearer "));
    if headers.contains_key(header::ORIGIN) && !has_token {
        return Err(denied("a web page cannot open a tunnel; use the proxy"));
    }
    let (scope, port, socket) =
        (request.runnable_scope().await?, port(&request)?, Socket::accept(&request, payload)?);
    let (from_sandbox, mut to_sandbox) =
        tokio::io::split(request.holdover().connect(&scope, port).await?);
    Ok(socket.serve(async move |mut session, mut messages| {
        let down = async {
            let mut chunks = ReaderStream::with_capacity(from_sandbox, 64 << 10);
            while let Some(chunk) = chunks.try_next().await.map_err(Error::from_io)? {
                if session.binary(chunk).await.is_err() {
                    return Ok(());
                }
            }
            drop(session.binary("").await);
            // The client closes the socket, once it has ended its own direction too.
            std::future::pending::<Result<()>>().await
        };
        let up = async {
            while let Some(AggregatedMessage::Binary(bytes)) = messages.next().await {
                let sent = match bytes.is_empty() {
                    true => to_sandbox.shutdown().await,
                    false => to_sandbox.write_all(&bytes).await,
                };
                sent.map_err(|error| Error::PortFailed(error.to_string()))?;
            }
            Ok(())
        };
        tokio::select! { ended = down => ended, ended = up => ended }
    }))
}
