//! What needs no lease: processes, turns, the audit trail, usage, previews and reloads.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use actix_web::http::StatusCode;
use actix_web::{HttpResponse, web};
use futures_util::future::BoxFuture;

use super::{no_content, ok};
use crate::model::{Reloaded, Result};
use crate::server::previews;
use crate::server::problem::Problem;
use crate::server::rest::wire;
use crate::server::sessions::{Answer, Request, denied, invalid};
use crate::support::runtime::lock;

const DEFAULT_TTL_MS: u64 = 86_400_000;
const LONGEST_TTL_MS: u64 = 30 * DEFAULT_TTL_MS;

type Reload = dyn Fn() -> BoxFuture<'static, Result<Reloaded>> + Send + Sync;

/// What the app that has the API has set up.
#[derive(Default)]
pub struct Controls {
    pub reload: Mutex<Option<Arc<Reload>>>,
    pub serves_previews: AtomicBool,
}

fn not_set_up(detail: &str) -> Problem {
    Problem::new(StatusCode::CONFLICT, "not_set_up", detail)
}

pub async fn processes(request: Request) -> Answer {
    ok(request.holdover().processes(&request.scope()?).await?)
}

pub async fn turns(request: Request) -> Answer {
    ok(request.holdover().turns(&request.scope()?).await?)
}

pub async fn commands(request: Request) -> Answer {
    let wire::CommandsQuery { before, limit } = request.query()?;
    let limit = Some(limit.unwrap_or(1000)).filter(|limit| (1..=1000).contains(limit));
    let limit = limit.ok_or_else(|| invalid("`limit` must be between 1 and 1000"))?;
    ok(request.holdover().commands(&request.scope()?, before, limit).await?)
}

pub async fn usage(request: Request) -> Answer {
    if request.grant.scopes.is_some() {
        return Err(denied("usage is a whole tenant's, and your access is to some of its scopes"));
    }
    let tenant = (!request.grant.is_operator()).then_some(request.grant.tenant.as_str());
    ok(request.holdover().usage(tenant).await?)
}

pub async fn reload(request: Request, controls: web::Data<Controls>) -> Answer {
    request.require_operator()?;
    let reload = lock(&controls.reload).clone();
    let reload = reload.ok_or_else(|| {
        not_set_up("this server has no settings to read again; only `holdover serve` does")
    })?;
    // It may revoke this very request's token.
    match request.holdover().io().run_to_end(reload()).await {
        Err(error @ crate::model::Error::Settings(_)) => Err(Problem::new(
            StatusCode::UNPROCESSABLE_ENTITY,
            error.code(),
            format!("{error}; nothing has changed"),
        )),
        reloaded => ok(reloaded?),
    }
}

pub async fn create_preview(
    request: Request,
    payload: web::Payload,
    controls: web::Data<Controls>,
) -> Answer {
    let wire::PreviewRequest { port, ttl_ms } = request.json(payload).await?;
    let (scope, ttl_ms) = (request.runnable_scope().await?, ttl_ms.unwrap_or(DEFAULT_TTL_MS));
    if port == 0 || !(1..=LONGEST_TTL_MS).contains(&ttl_ms) {
        return Err(invalid(
            "`port` is between 1 and 65535, and `ttl_ms` is between 1 and 30 days",
        ));
    } else if !controls.serves_previews.load(SeqCst) {
        return Err(not_set_up("this app serves no previews; it must register `Api::previews`"));
    }
    let ttl = Duration::from_millis(ttl_ms);
    let (preview, url) =
        previews::create(request.holdover(), &scope, port, ttl, &request.http).await?;
    Ok(HttpResponse::Created().json(wire::NewPreview { preview, url }))
}

pub async fn list_previews(request: Request) -> Answer {
    let scope_id = request.holdover().scope_id(&request.scope()?).await?;
    ok(request
        .holdover()
        .with_core(async move |core| core.catalog.previews(&scope_id).await)
        .await?)
}

pub async fn revoke_preview(request: Request) -> Answer {
    let (scope_id, id) =
        (request.holdover().scope_id(&request.scope()?).await?, request.segment("preview"));
    // PostgreSQL refuses some characters that no id has.
    let id = crate::model::printable(&id);
    no_content(
        request
            .holdover()
            .with_core(async move |core| core.catalog.remove_preview(&scope_id, &id).await)
            .await,
    )
}
