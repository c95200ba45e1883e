//! Health, metrics, events and maintenance.

mod doctor;

use std::time::{Duration, Instant};

use actix_web::http::StatusCode;
use actix_web::{HttpResponse, web};
use bytes::Bytes;
use futures_util::{StreamExt, stream};
use holdover_actors::Scope;

use super::ok;
use crate::api::Holdover;
use crate::model::{Error, EventKind, Health};
use crate::server::rest::{openapi, sse, wire};
use crate::server::sessions::{Answer, Request, Sessions};
pub use doctor::{doctor, try_sandboxes};

const HEALTH_TIMEOUT: Duration = Duration::from_secs(3);

/// Anybody may ask, so callers who come together share one probe.
#[derive(Default)]
pub struct HealthCheck(tokio::sync::Mutex<Option<(Instant, Health)>>);

impl HealthCheck {
    async fn run(&self, holdover: &Holdover) -> Health {
        let asked = Instant::now();
        let mut last = self.0.lock().await;
        match &*last {
            Some((ended, health)) if *ended >= asked => health.clone(),
            _ => {
                let health = holdover.health(HEALTH_TIMEOUT).await;
                last.insert((Instant::now(), health)).1.clone()
            }
        }
    }
}

pub async fn healthz(sessions: web::Data<Sessions>, probe: web::Data<HealthCheck>) -> HttpResponse {
    let health = probe.run(&sessions.holdover).await;
    let status = match (sessions.holdover.check_open(), health.is_ok()) {
        (Err(_), _) => "closing",
        (Ok(()), true) => "ok",
        (Ok(()), false) => "failing",
    };
    let word = |error: Option<Error>| error.map_or("ok", |error| error.code()).to_owned();
    let body = wire::Health {
        status: status.into(),
        engine: word(health.engine.err()),
        store: word(health.store.err()),
        catalog: word(health.catalog.err()),
    };
    let code = if status == "ok" { StatusCode::OK } else { StatusCode::SERVICE_UNAVAILABLE };
    HttpResponse::build(code).json(body)
}

pub async fn metrics(request: Request) -> Answer {
    request.require_metrics()?;
    let kind = "application/openmetrics-text; version=1.0.0; charset=utf-8";
    Ok(HttpResponse::Ok().content_type(kind).body(request.holdover().metrics().await?))
}

pub async fn spec(request: Request) -> Answer {
    ok(openapi::document(request.http.path().trim_end_matches("openapi.json")))
}

pub async fn events(request: Request) -> Answer {
    let wire::EventsQuery { scope, progress } = request.query()?;
    let only = scope.map(|name| request.named_scope(&name)).transpose()?;
    let grant = request.grant.clone();
    let is_wanted = move |scope: &Scope| {
        grant.includes(scope.name()) && only.as_ref().is_none_or(|only| only == scope)
    };
    let events =
        request.holdover().tenant_events(&request.grant.tenant).map(move |event| match event {
            Ok(event) if !progress && matches!(event.kind, EventKind::Progress { .. }) => {
                Bytes::new()
            }
            Ok(event) if !event.scope.as_ref().is_none_or(&is_wanted) => Bytes::new(),
            Ok(event) => {
                let event = serde_json::json!(event);
                sse::event(event["type"].as_str().unwrap_or_default(), &event)
            }
            Err(error) => sse::failure(error.into()),
        });
    // The comment tells the client that it is now listening.
    Ok(sse::respond(stream::iter([Bytes::from_static(b":\n\n")]).chain(events)))
}

pub async fn gc(request: Request, payload: web::Payload) -> Answer {
    request.require_operator()?;
    let (wire::GcRequest { dry_run }, holdover) =
        (request.json(payload).await?, request.holdover());
    ok(if dry_run == Some(true) { holdover.gc_dry_run().await? } else { holdover.gc().await? })
}

pub async fn verify(request: Request, payload: web::Payload) -> Answer {
    let wire::VerifyRequest { scope } = request.json(payload).await?;
    let scope = match scope {
        Some(name) => Some(request.named_scope(&name)?),
        None => request.require_operator().map(|()| None)?,
    };
    ok(request.holdover().verify(scope.as_ref()).await?)
}
