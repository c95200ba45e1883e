use actix_web::http::StatusCode;
use actix_web::http::header::{HeaderName, HeaderValue};
use actix_web::{HttpResponse, ResponseError, web};
use holdover_actors::Receipt;

use super::{no_content, ok};
use crate::api::Acquire;
use crate::model::Error;
use crate::server::problem::Problem;
use crate::server::rest::extract::{Answer, Caller, invalid, millis, parse_json};
use crate::server::rest::idempotency::{self, Admission};
use crate::server::rest::ids::Ids;
use crate::server::rest::{UNSTARTED, wire};

pub fn acquiring(
    acquire: Acquire,
    template: Option<String>,
    wait_ms: Option<u64>,
) -> Answer<Acquire> {
    let acquire = template.into_iter().fold(acquire, Acquire::template);
    Ok(millis("wait_ms", wait_ms, 0)?.into_iter().fold(acquire, Acquire::wait))
}

pub async fn acquire(caller: Caller, payload: web::Payload) -> Answer {
    let body = caller.body(payload).await?;
    let request: wire::AcquireRequest = parse_json(&body)?;
    let holdover = &caller.state.holdover;
    let (acquire, name, template) = match (request.scope, request.container) {
        (Some(name), None) => {
            let scope = caller.named_scope(&name)?;
            let template = caller.template_for(&scope, request.template).await?;
            (holdover.acquire(scope), name, template)
        }
        (None, Some(name)) => {
            caller.require_operator()?;
            (holdover.acquire_container(&name), name, request.template)
        }
        _ => return Err(invalid("give either `scope` or `container`")),
    };
    let acquire = acquiring(acquire, template, request.wait_ms)?;
    let acquire = millis("ttl_ms", request.ttl_ms, 1)?.into_iter().fold(acquire, Acquire::ttl);
    let acquire = request
        .env
        .into_iter()
        .flatten()
        .fold(acquire, |acquire, (name, value)| acquire.env(name, value));
    let mut ticket = match caller.state.idempotency.admit(&caller, &name, &body).await? {
        Admission::Replay(response) => return Ok(response),
        Admission::Proceed(ticket) => ticket,
    };

    // A failure or a disconnection has had no effect, and leaves the key free for the retry.
    let lease = match acquire.await {
        Ok(lease) => lease,
        Err(error) => return refuse_unstarted(&caller, &name, error).await,
    };
    ticket.iter_mut().for_each(|ticket| ticket.bind(&lease));
    let (start, snapshot, unsaved) = (lease.start().to_string(), lease.snapshot(), lease.unsaved());
    let answer = wire::Lease {
        scope: lease.scope().to_string(),
        took_over: lease.took_over(),
        id: Ids::add_lease(&caller.state, lease),
        start,
        snapshot,
        unsaved,
    };
    let outcome = idempotency::outcome(StatusCode::CREATED, &answer);
    ticket.into_iter().for_each(|ticket| ticket.finish(&outcome));
    idempotency::respond(outcome)
}

/// A replica that forwarded the request here can serve it itself, if this one is closing.
#[cfg_attr(not(feature = "postgres"), allow(unused_variables))]
pub async fn refuse_unstarted(caller: &Caller, scope: &str, error: Error) -> Answer {
    let Error::Closed = error else { return Err(error.into()) };
    #[cfg(feature = "postgres")]
    crate::server::rest::forward::free_key(caller, scope).await;
    let mut response = error.error_response();
    response
        .headers_mut()
        .insert(HeaderName::from_static(UNSTARTED), HeaderValue::from_static("1"));
    Ok(response)
}

pub async fn renew(caller: Caller) -> Answer {
    caller.lease()?.renew().await?;
    ok(wire::Id { id: caller.segment("lease") })
}

pub async fn hold(caller: Caller, payload: web::Payload) -> Answer {
    let request: wire::HoldRequest = caller.json(payload).await?;
    let id = caller.state.ids.add_hold(caller.sandbox()?.hold(request.label).await?)?;
    Ok(HttpResponse::Created().json(wire::Id { id }))
}

pub async fn write_done(caller: Caller) -> Answer {
    let (ids, id) = (&caller.state.ids, caller.segment("hold"));
    let hold = ids.hold(&caller, &id)?;
    ids.remove_hold(&id);
    no_content(hold.done().await)
}

pub async fn release(caller: Caller) -> Answer {
    let wire::ReleaseQuery { wait } = caller.query()?;
    let id = caller.segment("lease");
    let saved = match caller.lease().map(|lease| lease.release()) {
        Ok(release) if wait => Some(release.await),
        Ok(_) => None,
        Err(refusal) if refusal.status_code() == StatusCode::NOT_FOUND => return Err(refusal),
        Err(_) => Some(caller.state.ids.receipt(&caller, &id)?).filter(|_| wait),
    };
    match saved {
        Some(saved) => ok(receipt(saved)?),
        None => Ok(HttpResponse::Accepted().json(wire::Id { id })),
    }
}

/// A save that failed is the server's failure, whatever its cause.
pub fn receipt(saved: crate::model::Result<Receipt>) -> Answer<Receipt> {
    saved.map_err(|error| match Problem::from(error) {
        problem if problem.status < 500 => {
            Problem::new(StatusCode::BAD_GATEWAY, &problem.code, problem.detail)
        }
        problem => problem,
    })
}

pub async fn checkpoint(caller: Caller) -> Answer {
    ok(caller.sandbox()?.checkpoint().await?)
}
