use std::time::{Duration, Instant};

use actix_web::http::StatusCode;
use actix_web::{HttpResponse, web};
use bytes::Bytes;
use futures_util::{StreamExt, stream};
use holdover_actors::Scope;

use super::ok;
use crate::api::Holdover;
use crate::model::{Error, EventKind, Health, Result};
use crate::server::rest::extract::{Answer, Caller};
use crate::server::rest::{State, openapi, sse, wire};

const HEALTH_PATIENCE: Duration = Duration::from_secs(3);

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
                let health = holdover.health(HEALTH_PATIENCE).await;
                last.insert((Instant::now(), health)).1.clone()
            }
        }
    }
}

pub async fn healthz(state: web::Data<State>) -> HttpResponse {
    let health = state.health.run(&state.holdover).await;
    let status = match (state.holdover.check_open(), health.is_ok()) {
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
    HttpResponse::build(if status == "ok" {
        StatusCode::OK
    } else {
        StatusCode::SERVICE_UNAVAILABLE
    })
    .json(body)
}

pub async fn doctor(caller: Caller) -> Answer {
    caller.require_operator()?;
    let health = caller.state.health.run(&caller.state.holdover).await;
    let check = |name: &str, outcome: Result<String>| wire::Check {
        name: name.into(),
        ok: outcome.is_ok(),
        detail: outcome.unwrap_or_else(|error| error.to_string()),
    };
    let engine = health.engine.clone().map(|engine| {
        format!("Docker {} at {}, on {}", engine.version, engine.host, engine.storage_driver)
    });
    let mut checks = vec![
        check("engine", engine),
        check("store", health.store.map(|()| "takes writes".into())),
        check("catalog", health.catalog.map(|()| "takes writes".into())),
    ];
    if let Ok(engine) = health.engine {
        let unenforced = || {
            Error::EngineUnavailable(
                "the engine cannot limit memory and processes; enable their cgroup controllers"
                    .into(),
            )
        };
        checks.push(check(
            "limits",
            engine
                .enforces_limits
                .then(|| "memory and processes are limited".into())
                .ok_or_else(unenforced),
        ));
    }
    // If the catalog does not answer, its own check has said so.
    for difference in caller.state.holdover.disagreements().await.unwrap_or_default() {
        checks.push(check("templates", Err(Error::Settings(difference.into()))));
    }
    ok(wire::Diagnosis { version: env!("CARGO_PKG_VERSION").into(), checks })
}

pub async fn metrics(caller: Caller) -> Answer {
    caller.require_metrics()?;
    let text = caller.state.holdover.metrics().await?;
    Ok(HttpResponse::Ok()
        .content_type("application/openmetrics-text; version=1.0.0; charset=utf-8")
        .body(text))
}

pub async fn spec(caller: Caller) -> Answer {
    ok(openapi::document(caller.request.path().trim_end_matches("openapi.json")))
}

pub async fn events(caller: Caller) -> Answer {
    let wire::EventsQuery { scope, progress } = caller.query()?;
    let only = scope.map(|name| caller.named_scope(&name)).transpose()?;
    let grant = caller.grant.clone();
    let is_wanted = move |scope: &Scope| {
        grant.includes(scope.name()) && only.as_ref().is_none_or(|only| only == scope)
    };
    let events =
        caller.state.holdover.tenant_events(&caller.grant.tenant).map(move |event| match event {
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

pub async fn gc(caller: Caller, payload: web::Payload) -> Answer {
    caller.require_operator()?;
    let (wire::GcRequest { dry_run }, holdover) =
        (caller.json(payload).await?, &caller.state.holdover);
    ok(if dry_run == Some(true) { holdover.gc_dry_run().await? } else { holdover.gc().await? })
}

pub async fn verify(caller: Caller, payload: web::Payload) -> Answer {
    let wire::VerifyRequest { scope } = caller.json(payload).await?;
    let scope = match scope {
        Some(name) => Some(caller.named_scope(&name)?),
        None => caller.require_operator().map(|()| None)?,
    };
    ok(caller.state.holdover.verify(scope.as_ref()).await?)
}
