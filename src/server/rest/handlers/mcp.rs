//! MCP's streamable HTTP transport.
//!
//! It stores no session, so any replica can take any request. The session id that it gives a client
//! only tells that client's request ids from another's, when one of them cancels a call.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, Weak};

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
use tokio_util::sync::CancellationToken;
use url::Url;

use super::tools::tools_of;
use crate::server::is_loopback;
use crate::server::mcp::{CANCELLED, Server};
use crate::server::rest::access::denied;
use crate::server::rest::extract::{Answer, Caller, MAX_JSON, invalid};
use crate::server::rest::relay;
use crate::support::runtime::{lock, random_id};

const SESSION: &str = "mcp-session-id";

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

#[derive(PartialEq, Eq, Hash)]
struct CallKey {
    scope: Scope,
    session: Option<Vec<u8>>,
    id: RequestId,
}

/// The tool calls in flight. A cancellation comes as a request of its own, and finds its call here.
#[derive(Default)]
pub struct Calls(Mutex<HashMap<CallKey, Vec<Weak<CancellationToken>>>>);

impl Calls {
    /// The call can be cancelled for as long as its token is kept.
    fn add(&self, key: CallKey) -> Arc<CancellationToken> {
        let (mut calls, token) = (lock(&self.0), Arc::default());
        calls.retain(|_, tokens| {
            tokens.retain(|token| token.strong_count() > 0);
            !tokens.is_empty()
        });
        calls.entry(key).or_default().push(Arc::downgrade(&token));
        token
    }

    /// Clients that send no session id may share a key. Then none of their commands is killed,
    /// since it could be the wrong one.
    fn cancel(&self, key: &CallKey) {
        let calls = lock(&self.0);
        let live: Vec<_> = calls.get(key).into_iter().flatten().filter_map(Weak::upgrade).collect();
        if let [only] = &live[..] {
            only.cancel();
        }
    }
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

pub async fn serve(caller: Caller, payload: web::Payload) -> Answer {
    let crate::server::mcp::Query { scope, template } = caller.query()?;
    let tools = tools_of(&caller, caller.named_scope(&scope)?, template).await?;
    let body = caller.body(payload).await?;
    let Envelope { method, id, params } = serde_json::from_slice(&body).unwrap_or_default();
    let session = caller.request.headers().get(SESSION).map(|id| id.as_bytes().to_vec());
    let key = |id| CallKey { scope: tools.scope.clone(), session, id };
    let calls = &caller.state.mcp_calls;
    let cancelled = match (method.as_str(), id, params.request_id) {
        ("tools/call", Some(id), _) => calls.add(key(id)),
        ("notifications/cancelled", _, Some(id)) => {
            calls.cancel(&key(id));
            Arc::default()
        }
        _ => Arc::default(),
    };
    let server = Server::new(move |name, arguments| {
        let (tools, cancelled) = (tools.clone(), cancelled.clone());
        let call = async move {
            match cancelled.run_until_cancelled(tools.call(&name, arguments)).await {
                Some(answer) => answer.map_err(|problem| problem.detail),
                None => Err(CANCELLED.to_owned()),
            }
        };
        call.boxed()
    });
    exchange(server, &caller.request, body, (method == "initialize").then(random_id)).await
}

/// Has `server` answer one message.
async fn exchange(
    server: Server,
    request: &HttpRequest,
    body: Bytes,
    new_session: Option<String>,
) -> Answer {
    // The check of `Host` guards servers that want no token, which this one always does.
    let config = StreamableHttpServerConfig::default()
        .with_legacy_session_mode(false)
        .with_json_response(true)
        .with_max_request_body_bytes(MAX_JSON)
        .disable_allowed_hosts();
    let service = StreamableHttpService::new(
        move || Ok(server.clone()),
        Arc::new(NeverSessionManager::default()),
        config,
    );
    let request = relay::head(request, "/mcp", |name| !matches!(name, "authorization" | SESSION))
        .body(Full::new(body))
        .map_err(|error| invalid(error.to_string()))?;
    let (head, body) = service.handle(request).await.into_parts();
    let mut response = HttpResponse::build(
        StatusCode::from_u16(head.status.as_u16()).unwrap_or(StatusCode::INTERNAL_SERVER_ERROR),
    );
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
