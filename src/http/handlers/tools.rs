use std::sync::Arc;

use actix_web::http::StatusCode;
use actix_web::{HttpResponse, web};
use futures_util::FutureExt;
use http_body_util::{BodyDataStream, Full};
use rmcp::transport::streamable_http_server::session::never::NeverSessionManager;
use rmcp::transport::streamable_http_server::{StreamableHttpServerConfig, StreamableHttpService};

use super::ok;
use crate::Scope;
use crate::http::extract::{Answer, Caller, invalid};
use crate::http::{relay, wire};
use crate::mcp::{Server, Tools};

async fn tools(caller: &Caller, scope: Scope, template: Option<String>) -> Answer<Tools> {
    let template = caller.template_for(&scope, template).await?;
    Ok(Tools { holdover: caller.state.holdover.clone(), scope, template })
}

pub async fn call(caller: Caller, payload: web::Payload) -> Answer {
    let wire::ToolQuery { template } = caller.query()?;
    let tools = tools(&caller, caller.scope()?, template).await?;
    ok(tools.call(&caller.segment("tool"), caller.json(payload).await?).await?)
}

/// It keeps no session, so any replica can take any request.
pub async fn mcp(caller: Caller, payload: web::Payload) -> Answer {
    let wire::McpQuery { scope, template } = caller.query()?;
    let tools = tools(&caller, caller.named_scope(&scope)?, template).await?;
    let server = Server::new(move |name, arguments| {
        let tools = tools.clone();
        async move { tools.call(&name, arguments).await.map_err(|error| error.to_string()) }.boxed()
    });
    // The check of `Host` guards servers that want no token, which this one always does.
    let config = StreamableHttpServerConfig::default()
        .with_legacy_session_mode(false)
        .with_json_response(true)
        .disable_allowed_hosts();
    let service = StreamableHttpService::new(
        move || Ok(server.clone()),
        Arc::new(NeverSessionManager::default()),
        config,
    );

    let request = relay::head(&caller.request, "/mcp", |name| name != "authorization")
        .body(Full::new(caller.body(payload).await?));
    let (head, body) =
        service.handle(request.map_err(|error| invalid(error.to_string()))?).await.into_parts();
    let mut response = HttpResponse::build(
        StatusCode::from_u16(head.status.as_u16()).unwrap_or(StatusCode::INTERNAL_SERVER_ERROR),
    );
    for (name, value) in &head.headers {
        response.append_header((name.as_str(), value.as_bytes()));
    }
    Ok(response.body(actix_web::body::BodyStream::new(BodyDataStream::new(body))))
}
