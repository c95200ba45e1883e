//! MCP's streamable HTTP transport.
//!
//! It stores no session, so any replica can take any request. The session id that it gives a client
//! only tells that client's request ids from another's, when one of them cancels a call.

use std::sync::Arc;

use actix_web::http::{StatusCode, header};
use actix_web::{HttpRequest, HttpResponse, web};
use bytes::Bytes;
use futures_util::FutureExt;
use holdover_actors::Scope;
use http_body_util::{BodyDataStream, Full};
use rmcp::model::RequestId;
use rmcp::transport::streamable_http_server::session::never::NeverSessionManager;
use rmcp::transport::streamable_http_server::{StreamableHttpServerConfig, StreamableHttpService};
use serde::Deserialize;
use tokio::sync::watch;
use url::Url;

use super::{CANCELLED, Server, Tools};
use crate::server::is_loopback;
use crate::server::sessions::{Answer, MAX_JSON, Request, denied, invalid, relay};
use crate::support::in_use::InUse;
use crate::support::runtime::random_id;

const SESSION: &str = "mcp-session-id";

/// The query of the endpoint, which chooses the sandbox.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Query {
    #[serde(default = "default_scope")]
    pub scope: String,
    pub template: Option<String>,
}

fn default_scope() -> String {
    "mcp".into()
}

/// What this transport needs to know of a message. The protocol's library checks the rest.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Envelope {
    method: String,
    id: Option<RequestId>,
    params: Params,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Params {
    request_id: Option<RequestId>,
}

/// A call's scope, its client's session id, and its request id.
type CallKey = (Scope, Option<Vec<u8>>, RequestId);

/// The tool calls in flight. A cancellation comes as a request of its own, and finds its call here.
#[derive(Default)]
pub struct Calls(InUse<CallKey, watch::Sender<()>>);

pub fn endpoint(calls: web::Data<Calls>) -> actix_web::Resource {
    web::resource("/mcp").app_data(calls).to(serve)
}

/// Refuses a request from a web page that is not this server's own.
pub fn check_origin(request: &HttpRequest) -> Answer<()> {
    let Some(origin) = request.headers().get(header::ORIGIN) else { return Ok(()) };
    if origin.to_str().is_ok_and(|origin| is_own_origin(origin, request.connection_info().host())) {
        return Ok(());
    }
    Err(denied(
        "a web page of another origin cannot use MCP; connect from a program, which sends no `Origin`",
    ))
}

fn is_own_origin(origin: &str, host: &str) -> bool {
    let Ok(origin) = Url::parse(origin) else { return false };
    let Ok(own) = Url::parse(&format!("{}://{host}", origin.scheme())) else { return false };
    if is_loopback(&origin) && is_loopback(&own) {
        return origin.port_or_known_default() == own.port_or_known_default();
    }
    // Anybody can point a name of their own at this address, but cannot get a certificate with it.
    origin.origin() == own.origin() && (origin.scheme() == "https" || origin.domain().is_none())
}

async fn serve(request: Request, calls: web::Data<Calls>, payload: web::Payload) -> Answer {
    let Query { scope, template } = request.query()?;
    let scope = request.named_scope(&scope)?;
    let tools = Tools::new(&request, scope.clone(), template).await?;
    let body = request.body(payload).await?;
    let Envelope { method, id, params } = serde_json::from_slice(&body).unwrap_or_default();
    let session = request.http.headers().get(SESSION).map(|id| id.as_bytes().to_vec());
    let signal_of = |id| calls.0.get_or((scope, session, id), Default::default);
    let signal = match (method.as_str(), id, params.request_id) {
        ("tools/call", Some(id), _) | ("notifications/cancelled", _, Some(id)) => signal_of(id),
        _ => Arc::default(),
    };
    // Clients that send no session id may share a key. Unless exactly one call holds the signal
    // besides this request, none is cancelled, since it could be the wrong one.
    if method == "notifications/cancelled" && Arc::strong_count(&signal) == 2 {
        signal.send_replace(());
    }
    let cancelled = signal.subscribe();
    let server = Server::new(move |name, arguments| {
        let _kept_while_it_runs = &signal;
        let (tools, mut cancelled) = (tools.clone(), cancelled.clone());
        let call = async move {
            tokio::select! {
                biased;
                Ok(()) = cancelled.changed() => Err(CANCELLED.to_owned()),
                answer = tools.call(&name, arguments) => answer.map_err(|problem| problem.detail),
            }
        };
        call.boxed()
    });
    exchange(server, &request.http, body, (method == "initialize").then(random_id)).await
}

/// Has `server` answer one message.
async fn exchange(
    server: Server,
    request: &HttpRequest,
    body: Bytes,
    new_session: Option<String>,
) -> Answer {
    // The check of `Host` protects servers that need no token, and this one always needs one.
    let config = StreamableHttpServerConfig::default()
        .with_legacy_session_mode(false)
        .with_json_response(true)
        .with_max_request_body_bytes(MAX_JSON)
        .disable_allowed_hosts();
    let sessions = Arc::new(NeverSessionManager::default());
    let service = StreamableHttpService::new(move || Ok(server.clone()), sessions, config);
    let request = relay::head(request, "/mcp", |name| !matches!(name, "authorization" | SESSION))
        .body(Full::new(body))
        .map_err(|error| invalid(error.to_string()))?;
    let (head, body) = service.handle(request).await.into_parts();
    let status = StatusCode::from_u16(head.status.as_u16());
    let mut response = HttpResponse::build(status.unwrap_or(StatusCode::INTERNAL_SERVER_ERROR));
    for (name, value) in &head.headers {
        response.append_header((name.as_str(), value.as_bytes()));
    }
    if let Some(session) = new_session {
        response.insert_header((SESSION, session));
    }
    // Keeps a host app's compression from holding progress back.
    response.insert_header(header::ContentEncoding::Identity);
    Ok(response.body(actix_web::body::BodyStream::new(BodyDataStream::new(body))))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_origin_is_the_servers_own_only_if_nobody_else_could_have_it() {
        for (origin, host, is_own) in [
            ("http://127.0.0.1:7878", "127.0.0.1:7878", true),
            ("http://localhost:7878", "[::1]:7878", true),
            ("http://10.0.0.5:7878", "10.0.0.5:7878", true),
            ("https://gateway.example", "gateway.example", true),
            ("http://localhost:3000", "localhost:7878", false),
            ("https://other.example", "gateway.example", false),
            ("http://rebound.example:7878", "rebound.example:7878", false),
            ("file://", "localhost", false),
            ("nonsense", "localhost", false),
        ] {
            assert_eq!(is_own_origin(origin, host), is_own, "{origin} at {host}");
        }
    }
}
