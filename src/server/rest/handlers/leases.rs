//! Takes and ends leases and holds.

use std::time::{Duration, Instant};

use actix_web::http::StatusCode;
use actix_web::{HttpResponse, ResponseError, web};
use holdover_actors::Ending;

use super::{no_content, ok};
use crate::api::{Acquire, Hold, Sandbox};
use crate::model::Error;
use crate::server::rest::extract::millis;
use crate::server::rest::wire;
use crate::server::sessions::idempotency::{self, Admission};
use crate::server::sessions::{Answer, Request, invalid, parse_json, turn};
use crate::settings::Credential;

/// The options that a lease and a one-request turn both take.
pub struct Terms {
    pub template: Option<String>,
    pub wait_ms: Option<u64>,
    pub label: Option<String>,
    pub allow: Option<Vec<String>>,
    pub max_defer_ms: Option<u64>,
    pub credentials: Option<Vec<wire::CredentialRequest>>,
}

impl Terms {
    pub fn apply(self, acquire: Acquire) -> Answer<Acquire> {
        let acquire = self.template.into_iter().fold(acquire, Acquire::template);
        let acquire = self.label.into_iter().fold(acquire, Acquire::label);
        let acquire = self.allow.into_iter().fold(acquire, Acquire::allow);
        let credentials = self.credentials.into_iter().flatten();
        let acquire = credentials
            .map(|it| Credential::new(it.origin, it.header, it.value))
            .fold(acquire, Acquire::credential);
        let acquire = millis("wait_ms", self.wait_ms, 0)?.into_iter().fold(acquire, Acquire::wait);
        Ok(millis("max_defer_ms", self.max_defer_ms, 0)?
            .into_iter()
            .fold(acquire, Acquire::max_defer))
    }
}

pub async fn acquire(request: Request, payload: web::Payload) -> Answer {
    let body = request.body(payload).await?;
    let wire::AcquireRequest {
        scope,
        container,
        template,
        wait_ms,
        ttl_ms,
        env,
        label,
        allow,
        max_defer_ms,
        credentials,
        autosave,
    } = parse_json(&body)?;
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
    let acquire =
        Terms { template, wait_ms, label, allow, max_defer_ms, credentials }.apply(acquire)?;
    let acquire = millis("ttl_ms", ttl_ms, 1)?.into_iter().fold(acquire, Acquire::ttl);
    let acquire = if autosave == Some(true) { acquire.autosave() } else { acquire };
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
        ttl_ms: lease.lease.terms.lease_ttl.as_millis() as u64,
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

pub async fn pause(request: Request) -> Answer {
    ok(request.lease(&request.segment("lease"))?.pause().await?)
}

pub async fn resume(request: Request) -> Answer {
    no_content(request.lease(&request.segment("lease"))?.resume().await)
}

pub async fn set_allow(request: Request, payload: web::Payload) -> Answer {
    let wire::AllowRequest { allow } = request.json(payload).await?;
    no_content(request.lease(&request.segment("lease"))?.set_allow(allow.as_deref()).await)
}

pub async fn resources(request: Request) -> Answer {
    ok(request.sandbox()?.resources().await?)
}

pub async fn hold(request: Request, payload: web::Payload) -> Answer {
    let body = request.body(payload).await?;
    let wire::HoldRequest { label } = parse_json(&body)?;
    take_hold(&request, &body, async |sandbox| sandbox.hold(label).await).await
}

pub async fn child(request: Request, payload: web::Payload) -> Answer {
    let body = request.body(payload).await?;
    let wire::ChildRequest { label, env } = parse_json(&body)?;
    let env = env.into_iter().flatten();
    let child = async |sandbox: &Sandbox| {
        env.fold(sandbox.child(label), |it, (name, value)| it.env(name, value)).await
    };
    take_hold(&request, &body, child).await
}

async fn take_hold(
    request: &Request,
    body: &[u8],
    take: impl AsyncFnOnce(&Sandbox) -> crate::model::Result<Hold>,
) -> Answer {
    let mut ticket = match request.admit(&request.handle_id(), body).await? {
        Admission::Replay(response) => return Ok(response),
        Admission::Proceed(ticket) => ticket,
    };
    let sandbox = request.sandbox()?;
    let id = request.add_hold(take(&sandbox).await?)?;
    ticket.commit(&sandbox);
    idempotency::respond(
        ticket.remember(idempotency::outcome(StatusCode::CREATED, &wire::Id { id })),
    )
}

pub async fn watch_hold(request: Request) -> Answer {
    let (wire::HoldQuery { until, wait_ms }, hold) =
        (request.query()?, request.hold(&request.segment("hold"))?);
    let news = async {
        match until {
            Some(wire::HoldNews::Wanted) => hold.wanted().await,
            Some(wire::HoldNews::Ended) => hold.ended().await,
            None => {}
        }
    };
    // When the time is up, the answer says that nothing has happened.
    drop(tokio::time::timeout(millis("wait_ms", wait_ms, 0)?.unwrap_or(Duration::MAX), news).await);
    hold.check()?;
    let remaining = hold.deadline().map(|at| at.saturating_duration_since(Instant::now()));
    let remaining_ms = remaining.map(|time| time.as_millis() as u64);
    ok(wire::HoldStatus { label: hold.label().into(), wanted: hold.is_wanted(), remaining_ms })
}

pub async fn discard(request: Request) -> Answer {
    let id = request.segment("lease");
    match request.lease(&id) {
        Ok(lease) => no_content(lease.discard().await),
        Err(refusal) => match request.receipt(&id) {
            Ok(Err(Error::LeaseEnded(Ending::Discarded))) => no_content(Ok(())),
            _ => Err(refusal),
        },
    }
}

pub async fn write_done(request: Request) -> Answer {
    let wire::EndHoldQuery { unfinished } = request.query()?;
    let hold = request.remove_hold(&request.segment("hold"))?;
    no_content(if unfinished { hold.give_up() } else { hold.done().await })
}

pub async fn cancel_call(request: Request) -> Answer {
    // A command may outlast the hold that it came through.
    if let Some(refusal) = request.sandbox().err().filter(|it| it.status_code() != StatusCode::GONE)
    {
        return Err(refusal);
    }
    let answer = request.cancel(&request.handle_id()).await?;
    let taken = answer.and_then(|body| serde_json::from_slice::<wire::Id>(&body).ok());
    // Dropping it ends it, unless it has ended already.
    drop(taken.map(|taken| request.remove_hold(&taken.id)));
    no_content(Ok(()))
}

pub async fn cancel_turn(request: Request) -> Answer {
    let answer = request.cancel(request.scope()?.name()).await?;
    let granted = answer.and_then(|body| serde_json::from_slice::<wire::Lease>(&body).ok());
    // One that has ended since needs no release.
    if let Some(Ok(lease)) = granted.map(|granted| request.lease(&granted.id)) {
        drop(lease.release());
    }
    no_content(Ok(()))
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
        Some(Err(discarded @ Error::LeaseEnded(Ending::Discarded))) => Err(discarded.into()),
        Some(saved) => ok(saved.map_err(turn::unsaved)?),
        None => Ok(HttpResponse::Accepted().json(wire::Id { id })),
    }
}

pub async fn checkpoint(request: Request) -> Answer {
    ok(request.sandbox()?.checkpoint().await?)
}
