//! Takes and ends leases and holds.

use actix_web::http::StatusCode;
use actix_web::{HttpResponse, ResponseError, web};

use super::{no_content, ok};
use crate::api::Acquire;
use crate::server::rest::extract::millis;
use crate::server::rest::wire;
use crate::server::sessions::idempotency::{self, Admission};
use crate::server::sessions::{Answer, Request, invalid, parse_json, turn};

pub fn acquiring(
    acquire: Acquire,
    template: Option<String>,
    wait_ms: Option<u64>,
) -> Answer<Acquire> {
    let acquire = template.into_iter().fold(acquire, Acquire::template);
    Ok(millis("wait_ms", wait_ms, 0)?.into_iter().fold(acquire, Acquire::wait))
}

pub async fn acquire(request: Request, payload: web::Payload) -> Answer {
    let body = request.body(payload).await?;
    let wire::AcquireRequest { scope, container, template, wait_ms, ttl_ms, env } =
        parse_json(&body)?;
    let (acquire, name, template) = match (scope, container) {
        (Some(name), None) => {
            let scope = request.named_scope(&name)?;
            let template = request.template_for(&scope, template).await?;
            (request.holdover().acquire(scope), name, template)
        }
        (None, Some(name)) => {
            request.require_operator()?;
            (request.holdover().acquire_container(&name), name, template)
        }
        _ => return Err(invalid("give either `scope` or `container`")),
    };
    let acquire = acquiring(acquire, template, wait_ms)?;
    let acquire = millis("ttl_ms", ttl_ms, 1)?.into_iter().fold(acquire, Acquire::ttl);
    let acquire = env.into_iter().flatten().fold(acquire, |it, (name, value)| it.env(name, value));
    let mut ticket = match request.admit(&name, &body).await? {
        Admission::Replay(response) => return Ok(response),
        Admission::Proceed(ticket) => ticket,
    };
    let lease = ticket.acquire(acquire).await?;
    ticket.commit(&lease);
    let answer = wire::Lease {
        scope: lease.scope().to_string(),
        start: lease.start().to_string(),
        snapshot: lease.snapshot(),
        unsaved: lease.unsaved(),
        took_over: lease.took_over(),
        id: request.add_lease(lease),
    };
    idempotency::respond(ticket.remember(idempotency::outcome(StatusCode::CREATED, &answer)))
}

pub async fn renew(request: Request) -> Answer {
    let id = request.segment("lease");
    request.lease(&id)?.renew().await?;
    ok(wire::Id { id })
}

pub async fn hold(request: Request, payload: web::Payload) -> Answer {
    let wire::HoldRequest { label } = request.json(payload).await?;
    let id = request.add_hold(request.sandbox()?.hold(label).await?)?;
    Ok(HttpResponse::Created().json(wire::Id { id }))
}

pub async fn write_done(request: Request) -> Answer {
    no_content(request.remove_hold(&request.segment("hold"))?.done().await)
}

pub async fn release(request: Request) -> Answer {
    let (wire::ReleaseQuery { wait }, id) = (request.query()?, request.segment("lease"));
    let saved = match request.lease(&id).map(|lease| lease.release()) {
        Ok(release) if wait => Some(release.await),
        Ok(_) => None,
        Err(refusal) if refusal.status_code() == StatusCode::NOT_FOUND => return Err(refusal),
        Err(_) => Some(request.receipt(&id)?).filter(|_| wait),
    };
    match saved {
        Some(saved) => ok(saved.map_err(turn::unsaved)?),
        None => Ok(HttpResponse::Accepted().json(wire::Id { id })),
    }
}

pub async fn checkpoint(request: Request) -> Answer {
    ok(request.sandbox()?.checkpoint().await?)
}
